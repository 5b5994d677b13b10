"""The supervisor itself: it owns the store, the sessions and agentctl. `boot` is the root.

Each part may import those after it: `boot`, `actions`, `subscriptions`, `sessions`, `runtime`,
`storage`. All may import `workspace`, `support` and `model`.
"""
