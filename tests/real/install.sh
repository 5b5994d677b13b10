#!/bin/sh
# Installs the pinned agents into .tools/, with Node 22 if this machine has an older one or none.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
tools=$here/../../.tools
PATH=$tools/node/bin:$PATH
mkdir -p "$tools/agents"

if ! node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null; then
    if ! command -v micromamba >/dev/null; then
        echo "The agents need Node 22 or later. Install it, or micromamba, which can fetch it." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$tools/node" --channel conda-forge nodejs=22
fi

cd "$tools/agents"
if ! cmp -s "$here/package-lock.json" installed.json; then
    cp "$here/package.json" "$here/package-lock.json" .
    npm ci --no-audit --no-fund
    cp package-lock.json installed.json
fi
