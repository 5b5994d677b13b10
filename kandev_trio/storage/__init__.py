"""Every line of SQL. `store` has the transactions, and `formats` the schema and its migrations.

One session's rows are read and written by its `repository`, with `journal` and `progress`.
`catalog` looks across sessions, and `reclaim` deletes the rows of those that were removed.
"""
