"""Words and layout for a terminal. It asks the supervisor nothing.

It may import `support` and `model`.
"""
