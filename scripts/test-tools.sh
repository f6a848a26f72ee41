#!/bin/sh
# Installs optional test tools from conda-forge. Tests that need one skip without it.
set -eu

tools="$(cd "$(dirname "$0")/.." && pwd)/.cache/tools"
if [ -x "$tools/bin/vault" ] && [ -x "$tools/bin/actionlint" ]; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba: tests that need vault or actionlint will look on PATH, or skip." >&2
    exit 0
fi
verb=create
[ ! -d "$tools/conda-meta" ] || verb=install
micromamba "$verb" --yes --quiet --prefix "$tools" --channel conda-forge vault actionlint
