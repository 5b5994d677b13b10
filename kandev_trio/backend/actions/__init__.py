"""What each request does, one small function for each. `dispatch` is the way in.

It may import every part of the backend but `boot`.
"""
