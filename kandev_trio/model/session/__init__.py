"""A session as a pure state machine. Start with `transitions`.

`state` is what a session knows, `step` collects what one transition changes, and `effects` are
what it asks to have done. Nothing here reads a clock, a file or a socket.
"""
