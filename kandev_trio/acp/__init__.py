"""The wire format of ACP, for agentctl and for our own ACP and MCP servers.

`lines` finds JSON messages in a stream, `rpc` pairs requests with responses, and `untrusted` reads
fields of JSON that may have any shape. None of them does I/O, or knows what a message means.
"""
