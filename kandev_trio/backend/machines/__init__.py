"""The runtimes on other machines.

`machines` holds them all, and says how long each lives. `host` and `job` are the two ways to one:
over `ssh` or a command, and as a Slurm job. Both dial through a `relay`, and leave `records`.
`slurm` runs Slurm's own programs, `parcels` carries files, and `remains` clears up after the dead.
"""
