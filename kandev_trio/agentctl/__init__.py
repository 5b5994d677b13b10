"""agentctl: the process beside the agents. It runs them, and turns their ACP into our events.

Nothing imports this package. The backend knows it only by `protocol.link` and `protocol.packets`.

Its tasks, from the outside in:

- `server` has the task tree, with a task for each agent or shell command, and the link.
- `lease` says how long they last, and `spool` holds what they report.
- `handler` is the life of one agent, and `children` starts and stops the processes.

ACP, with no I/O of its own:

- `conversation` has prompts and permission requests, and `handshake` what comes before them.
- `updates`, `tool_calls` and `tool_payloads` make events, and `faults` reads errors.
- `quirks` has all that is peculiar to one agent.

`mcp_servers` fills in variables before an agent starts. `relay` and `machine` run only on another
machine.
"""
