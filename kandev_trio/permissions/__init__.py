"""Decides which of an agent's permission requests need no person. All of it is pure.

`policy` gives the verdict, and `matching` says which of the user's rules fit a request.
`commands` finds what a shell line runs. The syntax of a rule is in `protocol.rules`.
"""
