"""The `kandev-trio` command. It may import every package but `agentctl`, and none imports it.

`main` declares the verbs, `commands` does them, `render` prints, and `daemon` is the process.
"""
