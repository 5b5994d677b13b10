"""Reaching an agentctl. Nothing here knows of sessions.

A *runtime* is one agentctl and the link to it (`runtime`). How it is reached, and how its end is
found out, is its *transport*: `local` has those of this machine. An *execution* is one agent
process or command in a runtime (`execution`). One `manager` owns all the runtimes of a boot.
"""
