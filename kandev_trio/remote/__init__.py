"""The runtimes on other machines. Only the backend's wiring imports this.

`machines` finds or starts a runtime for a session. `host` and `slurm_job` are the two transports:
over `ssh` or a command, and as a Slurm job. Both dial through a `relay`. `commands` makes their
command lines, `slurm` runs Slurm's own programs, and `untrusted` checks what a machine sends.
"""
