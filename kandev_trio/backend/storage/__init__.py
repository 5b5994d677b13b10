"""Every line of SQL: the store, its formats, the journal and the repositories.

It may import `support` and `model`.
"""
