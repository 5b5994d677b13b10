"""The `kandev-trio` command. It may import every package but `agentctl`, and none imports it.

`main` lists the verbs, `commands` has their flags and does their work, and `runner` gives each its
screen and its connection. `render` has the words and the layout, and `daemon` is the process.
"""
