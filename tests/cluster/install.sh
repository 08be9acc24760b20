#!/bin/sh
# Installs what the cluster tests run: Slurm, podman and Apptainer. For root on Debian; safe to repeat.
set -eu

cache="${MAKELM_TEST_CACHE:-$HOME/.cache/makelm-tests}"
packages="slurmctld slurmd slurm-client munge iproute2 util-linux mmdebstrap podman buildah runc
          catatonit ca-certificates"

fail() { echo "$0: $*" >&2; exit 1; }

[ "$(id -u)" = 0 ] || fail "the cluster tests need root, for Slurm and its network namespace."
command -v apt-get >/dev/null || fail "the cluster tests install their programs with Debian's apt-get."

if [ ! -x "$cache/apptainer/bin/apptainer" ]; then
    command -v micromamba >/dev/null ||
        fail "Apptainer comes from conda-forge through micromamba: put micromamba on PATH."
    micromamba create --yes --quiet --prefix "$cache/apptainer" \
        --override-channels --channel conda-forge apptainer
fi

missing=""
for package in $packages; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
        missing="$missing $package"
done
if [ -n "$missing" ]; then
    apt-get update --quiet=2
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet=2 --no-install-recommends \
        --option DPkg::Lock::Timeout=300 $missing
fi
