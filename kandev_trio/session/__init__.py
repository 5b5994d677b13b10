"""One session as a pure state machine. Nothing here reads a clock, a file or a socket.

`state` is what a session knows. Each thing that can happen to it is a *transition*: a function that
writes into a `draft` the new state, what to store, and what to do once that is stored. They are in
`transitions` (requests, a turn's steps, shutdown), `reports` (what agentctl tells us) and `folder`.
All are made of the parts in `turns`, `agent_process`, `approvals`, `unfinished`, `fallback`,
`metering` and `caps`.

Three rules decide the rest: `next_step` says what the session's task does next, `turns.decide` how
a turn has ended, and `chains.after_turn` what follows it.
"""
