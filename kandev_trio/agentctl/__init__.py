"""The child process that runs agents and speaks ACP to them."""
