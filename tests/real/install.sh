#!/bin/sh
# Installs the pinned agents into .tools/, with Node 22 if this machine has an older one or none.
# `install.sh FOLDER NAME` installs that folder's package-lock.json into .tools/NAME instead.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
source=$(cd "${1:-$here}" && pwd)
tools=$here/../../.tools
PATH=$tools/node/bin:$PATH
target=$tools/${2:-agents}
mkdir -p "$target"

if ! node -e 'process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)' 2>/dev/null; then
    if ! command -v micromamba >/dev/null; then
        echo "The agents need Node 22 or later. Install it, or micromamba, which can fetch it." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$tools/node" --channel conda-forge nodejs=22
fi

cd "$target"
if ! cmp -s "$source/package-lock.json" installed.json; then
    cp "$source/package.json" "$source/package-lock.json" .
    npm ci --no-audit --no-fund
    cp package-lock.json installed.json
fi
