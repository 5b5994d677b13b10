"""What the tree in `supervisor.py` runs.

`boot` wires the parts. A `live_session` applies the pure transitions, and the `registry` holds all
of them. `steps` does the I/O of a turn, and `folders` knows where its files are. `actions` performs
requests, and `subscriptions` is what clients watch.
"""
