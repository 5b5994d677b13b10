"""The names of the programs that are shells."""

POSIX_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh"})
"""Those that know `${NAME}`."""

SHELLS = POSIX_SHELLS | {"fish"}
