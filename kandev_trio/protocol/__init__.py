"""Every value that crosses a process or is stored, with its checks. All of it is pure.

`requests`, `events` and `info` are the API. `link`, `packets` and `operations` go to and from
agentctl. `records` is what the store keeps. `values` and `codec` say how each becomes JSON.
"""
