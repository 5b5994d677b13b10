"""What is known about the agents, and how to read what they report. All of it is pure.

`presets` describes each agent. `classifier` names a failure, `reset_times` reads when a limit
lifts, `tokens` says which tokens count, and `usage` adds up tokens and cost.
"""
