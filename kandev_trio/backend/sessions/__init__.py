"""Live sessions: they apply the rules of `model.session`, store the result and carry it out.

It may import `runtime`, `storage`, `support` and `model`.
"""
