"""What programs hold: sessions and turns, `open_supervisor`, `connect`, and the `Port` behind them.

Only `supervisor` and `local` may import the backend or the gateway, so that a client loads neither.
"""
