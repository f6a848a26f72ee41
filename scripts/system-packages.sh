#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing: the ones below and any given as arguments.
set -eu

wanted="bubblewrap ca-certificates gcc libc6-dev libseccomp2 libtss2-dev media-types netbase pkg-config swtpm swtpm-tools tpm2-tools tzdata $*"
case "$("${PYTHON:-python3}" -c 'import sys; print(sys.base_prefix)' 2>/dev/null || echo /usr)" in
/usr) wanted="$wanted python3-dev python3-venv" ;;
esac

if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Install the equivalents of these yourself: $wanted" >&2
    exit 0
fi

missing=""
for package in $wanted; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=""
if [ "$(id -u)" != 0 ]; then
    if ! command -v sudo >/dev/null; then
        echo "Packages are missing and there is no sudo. As root, run: apt-get install$missing" >&2
        exit 1
    fi
    sudo=sudo
fi
echo "Installing$missing"
$sudo apt-get update -qq
# shellcheck disable=SC2086 # one word per package
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
