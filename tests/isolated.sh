#!/bin/sh
# Runs a command in a PID namespace where there is one, so that a bug in the sweep can end
# nothing else on the machine. The inner shell is PID 1, and reaps orphans.
for user in "" "--map-root-user"; do
    if unshare $user --pid --fork --mount-proc true 2>/dev/null; then
        exec unshare $user --pid --fork --mount-proc --kill-child bash -c '"$@"; exit $?' - "$@"
    fi
done
echo "No PID namespace is available here; running without one." >&2
exec "$@"
