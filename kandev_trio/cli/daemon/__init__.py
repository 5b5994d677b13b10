"""The supervisor's own process: `serve`, `--standalone`, starting on demand, signals and the log.

It is the only part of the command that may import `backend` and `gateway`.
"""
