#!/bin/sh
# Installs optional test tools from conda-forge. Tests that need one skip without it.
set -eu

tools="$(cd "$(dirname "$0")/.." && pwd)/.cache/tools"
missing=""
for program in actionlint etcd kube-apiserver kubectl vault; do
    [ -x "$tools/bin/$program" ] || missing="$missing $program"
done
[ -n "$missing" ] || exit 0
if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba: tests will look on PATH for these, or skip:$missing" >&2
    exit 0
fi
verb=create
[ ! -d "$tools/conda-meta" ] || verb=install
micromamba "$verb" --yes --quiet --prefix "$tools" --channel conda-forge \
    actionlint etcd kubernetes-client kubernetes-server vault
