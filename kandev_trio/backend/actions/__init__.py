"""What each request does, one small function for each. `dispatch` has the table.

It may import every part of the backend but `boot`.
"""
