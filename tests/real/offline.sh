#!/bin/sh
# Runs a command with loopback as its only network, in a PID namespace of its own. Real agents
# call out by default, so without the namespaces it does not run at all.
# The inner shell is PID 1, and reaps orphans.
PATH=$PATH:/usr/sbin:/sbin
namespaces="--net --pid --fork --mount-proc --kill-child"
for user in "" "--map-root-user"; do
    if unshare $user $namespaces true 2>/dev/null; then
        exec unshare $user $namespaces bash -c 'ip link set lo up && "$@"; exit $?' - "$@"
    fi
done
echo "Cannot create network and PID namespaces here, so the real agents were not run." >&2
exit 1
