#!/bin/sh
# Unpacks Debian's sshd and Slurm into .tools/cluster, if this machine lacks them. lab.sh lays that
# folder over /usr. So no service, user or host key is added to the machine itself.
set -eu
PATH=$PATH:/usr/sbin
target=$(cd "$(dirname "$0")/../.." && pwd)/.tools/cluster
missing=
for program in ssh sshd munged slurmctld slurmd sbatch; do
    command -v $program >/dev/null || missing=yes
done
[ -n "$missing" ] && [ ! -d "$target" ] || exit 0

draft=$target.new
rm -rf "$draft"
mkdir -p "$draft/debs/partial"
apt-get update -qq
apt-get install -qq -y --download-only --no-install-recommends -o "Dir::Cache::archives=$draft/debs" \
    -o APT::Sandbox::User=root openssh-server openssh-client slurmctld slurmd slurm-client munge
for package in "$draft"/debs/*.deb; do
    dpkg --extract "$package" "$draft"
done
for program in "$draft"/usr/sbin/*-wlm; do # Installing would have made these links.
    [ ! -e "$program" ] || ln -s "$(basename "$program")" "${program%-wlm}"
done
[ ! -d "$draft/lib" ] || cp -a "$draft/lib" "$draft/usr/"
rm -rf "$draft/debs"
mv "$draft" "$target"
