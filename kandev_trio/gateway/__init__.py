"""The HTTP and WebSocket API, and the files of the web console.

Of the backend it may import only `actions` and `subscriptions`.
"""
