"""Servers on stdio that are clients of the daemon: ACP for editors, and MCP for agents.

`acp_server` reads the editor's requests, `acp_view` keeps one session open in it, and `acp_updates`
translates that session's events. `mcp_server` is the whole of the other bridge.
"""
