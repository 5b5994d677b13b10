"""ACP's framing and JSON-RPC, and safe reads from the JSON that a peer sends.

It may import `model`.
"""
