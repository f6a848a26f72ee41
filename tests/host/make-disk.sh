#!/bin/bash
# Makes FOLDER/disk.raw, a Debian 13 on which this clone is installed as the docs say, and
# FOLDER/esp, its signed boot files. All downloads happen here, so the machine needs no network.
# The system and the dependencies are kept in .cache/host. Only the clone is installed each time.
set -euo pipefail
[ "$(id -u)" = 0 ] || exec sudo "$0" "$@"

folder=$1
clone=$(cd "$(dirname "$0")/../.." && pwd)
cached=$clone/.cache/host/debian-$(sha256sum <"$0" | cut -c 1-12).tar
root=$folder/root
trap 'rm -rf --one-file-system "$root"' EXIT

inside() {
    bwrap --bind "$root" / --dev /dev --proc /proc --perms 1777 --tmpfs /tmp \
        --ro-bind "$clone" /mnt --chdir /mnt \
        --ro-bind /etc/resolv.conf /etc/resolv.conf --ro-bind /etc/hosts /etc/hosts \
        --ro-bind /etc/ssl/certs /etc/ssl/certs \
        --clearenv --setenv PATH /usr/sbin:/usr/bin --setenv HOME /root bash -ec "$1"
}

bootstrap() {
    # The second line is what scripts/system-packages.sh would add. One pass is faster.
    mmdebstrap --quiet --variant=apt --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --include=systemd-sysv,udev,dbus,libpam-systemd,sudo,python3,python3-dev,python3-venv \
        --include=bubblewrap,ca-certificates,gcc,libc6-dev,libtss2-dev,pkg-config,swtpm-tools,tpm2-tools \
        trixie "$root"
}

unpack_boot_files() {
    # The cloud kernel has NVMe, ext4 and the TPM built in, so it needs no initrd and no modules.
    inside '
        apt-get update -qq
        kernel=$(apt-cache depends linux-image-cloud-amd64 | grep -o "linux-image-[0-9].*")
        cd /tmp
        apt-get -o APT::Sandbox::User=root download -qq $kernel shim-signed grub-efi-amd64-signed
        for package in *.deb; do dpkg-deb -x $package .; done
        install -D boot/vmlinuz-* /esp/vmlinuz
        install -D usr/lib/shim/shimx64.efi.signed /esp/EFI/BOOT/BOOTX64.EFI
        install -D usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed /esp/EFI/BOOT/grubx64.efi
        rm -r /var/lib/apt/lists/*'
}

install_as_documented() {
    inside "$(sed -n '/^## 1\./,/^## 2\./p' "$clone/docs/how-to/deploy-with-systemd.md" |
        sed -n '/^```sh/,/^```/{/^```/!p}')" >&2
}

if [ -e "$cached" ]; then
    mkdir "$root"
    tar --numeric-owner -xf "$cached" -C "$root"
    install_as_documented
else
    bootstrap
    unpack_boot_files
    install_as_documented
    inside '/opt/enclave/bin/pip download --quiet -d /opt/wheels certifi cryptography pyrage'
    mkdir -p "${cached%/*}"
    rm -f "${cached%/*}"/debian-*
    tar --numeric-owner -cf "$cached.part" -C "$root" .
    mv "$cached.part" "$cached"
    chown -R --reference="$clone" "${cached%/*}"
fi

# One machine is both the owner's and the host, so the units' placeholder can stay in them.
echo debian >"$root/etc/hostname"
echo "127.0.0.1 localhost debian OWNER" >"$root/etc/hosts"
inside '
    useradd --create-home alice
    echo "alice ALL=(ALL) NOPASSWD: ALL" >/etc/sudoers.d/alice
    mkdir /etc/uv
    printf "no-index = true\nfind-links = [\"/opt/wheels\"]\n" >/etc/uv/uv.toml
    cp tests/host/commands.py /opt
    cp tests/host/commands.service /etc/systemd/system
    systemctl --quiet enable commands
    systemctl --quiet mask getty.target apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer'
mv "$root/esp" "$folder"
mke2fs -q -t ext4 -d "$root" "$folder/disk.raw" 4G >/dev/null
chown -R --reference="$folder" "$folder/esp" "$folder/disk.raw"
