#!/bin/sh
# Installs conda-forge's build of each supported Python, as .cache/pythons/3.X/bin/python3.X.
# Arguments choose among the versions.
set -eu

pythons="$(cd "$(dirname "$0")/.." && pwd)/.cache/pythons"
[ $# != 0 ] || set -- 3.11 3.12 3.13 3.14
for version; do
    [ ! -x "$pythons/$version/bin/python$version" ] || continue
    if ! command -v micromamba >/dev/null; then
        echo "Python $version is installed with micromamba, which is not on PATH." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$pythons/$version" --channel conda-forge "python=$version"
done
