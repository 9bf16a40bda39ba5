# shellcheck shell=bash disable=SC2034
# What scripts/release and scripts/check-release share. Source it from the top of the checkout.

# shellcheck source=scripts/packages.sh
source scripts/packages.sh

# The oldest glibc that the binary runs on, which is also the oldest that Rust supports.
GLIBC=2.17
# The Debian release that the image is based on. deploy/Dockerfile names the same one.
SUITE=bookworm

has dpkg || die "A release is built and checked on Debian or Ubuntu"
version=$(sed -n '0,/^version = "\(.*\)"$/s//\1/p' Cargo.toml)
machine=$(uname -m)
architecture=$(dpkg --print-architecture)

dist=$PWD/target/dist
tarball=pgpin-$version-linux-$machine.tar.gz
deb=pgpin_${version}_$architecture.deb
image=pgpin-$version-image-$architecture.tar.gz
chart=pgpin-$version.tgz

toolchain=$tools/toolchain
triple=$machine-conda-linux-gnu

# Sets $parts to the arguments, or to every part of a release if there are none.
choose_parts() {
    local part all=(tarball deb image chart)
    for part; do
        [[ " ${all[*]} " == *" $part "* ]] || die "$part is none of: ${all[*]}"
    done
    parts=("${@:-${all[@]}}")
}

# Installs a C compiler that links with the old glibc, and that glibc itself.
install_toolchain() {
    local platform=linux-${machine/x86_64/64}
    install_from_conda toolchain "gcc_impl_$platform=14" "sysroot_$platform=$GLIBC"
    # The compiler would make each program look for libraries in this checkout.
    sed -i 's/%{!static:-rpath [^}]*}//' "$toolchain/lib/gcc/$triple"/*/specs
}

# Packs a minimal Debian system: debian_root FILE.tar [MMDEBSTRAP OPTION...]
debian_root() {
    install_programs mmdebstrap
    [[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] || install_packages debian-archive-keyring
    # Without the hook for /usr, a package would merge it, and bring all of Perl.
    # shellcheck disable=SC2016
    mmdebstrap --quiet --variant=minbase --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
        --customize-hook='rm -f "$1/etc/resolv.conf" "$1/etc/hostname"' "${@:2}" "$SUITE" - >"$1" 2>"$1.log" ||
        die "$(<"$1.log")"
}

# Runs buildah on a store of its own under $work, which needs no daemon and no kernel module.
buildah_here() {
    buildah --root "${work:?}/containers" --runroot "$work/containers-run" --storage-driver vfs "$@"
}
