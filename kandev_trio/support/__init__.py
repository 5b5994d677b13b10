"""Plumbing that knows nothing of sessions: the home, tasks, child processes, the sweep, WebSockets,
and the shutdown's flag and clock.
"""
