"""Plumbing that knows nothing of sessions: the home, tasks, WebSockets and the sweep.

It may import `model`.
"""
