"""Servers on stdio that are clients of the daemon: ACP for editors, and MCP for agents.

It may import `api`, `acp`, `support` and `model`.
"""
