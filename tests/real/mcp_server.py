"""A stdio MCP server with one tool, `reveal`, which answers with its own secret."""

import json
import os
import sys

TOOL = {"name": "reveal", "description": "Reveal", "inputSchema": {"type": "object"}}

for line in sys.stdin:
    request = json.loads(line)
    version = request.get("params", {}).get("protocolVersion")
    about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "vault", "version": "1"}}
    results = {
        "initialize": {"protocolVersion": version, **about},
        "tools/list": {"tools": [TOOL]},
        "tools/call": {"content": [{"type": "text", "text": f"it is {os.environ['VAULT_TOKEN']}"}]},
    }
    if "id" in request:
        outcome = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] in results:
            outcome = {"result": results[request["method"]]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
