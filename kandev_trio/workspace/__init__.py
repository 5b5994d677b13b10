"""All that touches a session's folder: git and path checks.

It may import `support` and `model`.
"""
