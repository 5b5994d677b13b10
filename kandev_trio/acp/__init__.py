"""The wire format of ACP, for agentctl and for our own ACP and MCP servers.

`rpc` finds JSON messages in a stream and pairs requests with responses, and `untrusted` reads
fields of JSON that may have any shape. Neither does I/O, or knows what a message means.
"""
