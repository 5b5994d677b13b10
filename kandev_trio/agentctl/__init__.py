"""The process beside the agents. It starts and stops them, and turns their ACP into our events.

It may import `acp`, `workspace`, `support` and `model`. The backend knows it only by `model.link`.
"""
