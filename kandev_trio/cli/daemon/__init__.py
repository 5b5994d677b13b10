"""The supervisor's own process: `serve` and its reloads, `--standalone`, signals and the log.

It is the only part of the command that may import `backend` and `gateway`.
"""
