"""Confines a command with bubblewrap. Read `confine` first.

policy     pure: which paths, variables and hosts a sandbox gets
hosts      pure: reads a request to the proxy, and judges its name and addresses
survey     looks at this machine for the policy
confine    starts a command inside
launcher   the first program inside, which hands its listening sockets out
proxy      serves those sockets: the only way out
"""
