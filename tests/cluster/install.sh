#!/bin/sh
# Unpacks Debian's sshd and Slurm under .tools: this machine's release into cluster, and Debian 13
# into cluster-trixie. lab.sh lays one over /usr. So nothing is installed on the machine itself.
set -eu
tools=$(cd "$(dirname "$0")/../.." && pwd)/.tools

# unpack NAME [SUITE]: with every library that the machine lacks, or has too old.
unpack() {
    target=$tools/$1 draft=$tools/$1.new
    [ ! -d "$target" ] || return 0
    rm -rf "$draft"
    mkdir -p "$draft/apt/archives/partial" "$draft/apt/lists/partial"
    apt-get -qq update
    if [ -n "${2:-}" ]; then # From the mirror that the machine itself uses.
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" >"$draft/apt/sources.list"
        set -- -o "Dir::Etc::SourceList=$draft/apt/sources.list" -o Dir::Etc::SourceParts=- \
            -o "Dir::State::lists=$draft/apt/lists"
        apt-get -qq -o "Dir::Cache=$draft/apt" -o APT::Sandbox::User=root "$@" update
    else
        set --
    fi
    apt-get -qq -o "Dir::Cache=$draft/apt" -o APT::Sandbox::User=root "$@" \
        install -y --download-only --reinstall --no-install-recommends \
        openssh-server openssh-client slurmctld slurmd slurm-client munge
    for package in "$draft"/apt/archives/*.deb; do
        dpkg --extract "$package" "$draft"
    done
    for program in "$draft"/usr/sbin/*-wlm; do # Installing would have made these links.
        [ ! -e "$program" ] || ln -sf "$(basename "$program")" "${program%-wlm}"
    done
    [ -L "$draft/lib" ] || [ ! -d "$draft/lib" ] || cp -a "$draft/lib" "$draft/usr/"
    rm -rf "$draft/apt"
    mv "$draft" "$target"
}

unpack cluster
unpack cluster-trixie trixie
