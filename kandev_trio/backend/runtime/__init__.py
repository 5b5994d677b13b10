"""A runtime is one agentctl and the way to reach it. An execution is one agent process in it.

It knows nothing of sessions, and may import `shutdown`, `support` and `model`.
"""
