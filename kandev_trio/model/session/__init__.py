"""A session as a pure state machine. Start with `transitions`.

`state` is what a session knows, `step` collects what one transition changes, and `effects` are
what it asks to have done. Transitions are made of the parts in `reports`, `turns`, `execution` and
`permissions`, each of which uses only those after it. Nothing here reads a clock, a file or a
socket.
"""
