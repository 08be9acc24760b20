#!/bin/sh
# Installs the lock into /opt/makelm/venv, for the Dockerfile and the Apptainer definition alike.
# Usage: install.sh cpu|cuda [default|cu126|...], the variant and its CUDA build of torch.
# Optional inputs, none of which stays in the image:
#   /run/secrets/ca    CA bundle        /run/secrets/pip   `export PIP_...=` lines
#   /run/wheels/       local wheels
set -eu

variant="$1"
build="${2:-default}"
home=/opt/makelm
lock="$home/runtime.txt"

fail() { echo "makelm image: $*" >&2; exit 1; }

# Takes Debian's names of the packages, then Red Hat's.
# shellcheck disable=SC2086
install_packages() {
    if command -v apt-get >/dev/null; then
        # Apt's own user can't read the secrets, and may not exist under --fakeroot.
        apt="apt-get --quiet=2 --option APT::Sandbox::User=root"
        if [ -s /run/secrets/ca ]; then apt="$apt --option Acquire::https::CAInfo=/run/secrets/ca"; fi
        $apt update &&
            DEBIAN_FRONTEND=noninteractive $apt install --yes --no-install-recommends $1 &&
            apt-get clean && rm -rf /var/lib/apt/lists/*
    elif command -v dnf >/dev/null; then
        dnf install --assumeyes --quiet --setopt=install_weak_deps=False $2 && dnf clean all
    else
        return 1
    fi
}

# NCCL opens these when it starts, and falls back to TCP in silence without them.
has_infiniband() {
    python3 -c 'import ctypes, sys; [ctypes.CDLL(name) for name in sys.argv[1:]]' \
        libibverbs.so.1 libmlx5.so.1 librdmacm.so.1 2>/dev/null
}

# torch.compile builds Python extensions while a step runs: Triton's in C, and its own in C++.
can_compile() {
    headers="$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')"
    for compiler in "gcc -x c" "g++ -x c++"; do
        echo '#include <Python.h>' |
            $compiler -I"$headers" -shared -fPIC -o /dev/null - 2>/dev/null || return 1
    done
}

install_torch_build() {
    "$pip" install --no-deps "torch==$torch+$1" ||
        fail "could not install torch $torch+$1 for $(uname -m). Set PIP_EXTRA_INDEX_URL to" \
            "PyTorch's $1 wheel index, or PIP_FIND_LINKS to a folder that holds the wheel."
}

export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_PROGRESS_BAR=off
# shellcheck disable=SC1091
if [ -s /run/secrets/pip ]; then . /run/secrets/pip; fi
if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi
if [ -d /run/wheels ]; then export PIP_FIND_LINKS="/run/wheels ${PIP_FIND_LINKS:-}"; fi

torch="$(sed -n 's/^torch==\([0-9.]*\).*/\1/p' "$lock")"
[ -n "$torch" ] || fail "the lock pins no torch."
python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "the base image needs python3, version 3.11 or newer."
python3 -m venv "$home/venv"
pip="$home/venv/bin/pip"

# The lock's `torch==VERSION` matches every build, so each variant narrows it.
case "$variant" in
cpu) install_torch_build cpu ;;
cuda) [ "$build" = default ] || install_torch_build "$build" ;;
*) fail "the variant is cpu or cuda, not '$variant'." ;;
esac

hint="Let the build reach the base image's package mirror, or give a --base-image that has them."
if ! has_infiniband; then
    install_packages "libibverbs1 ibverbs-providers librdmacm1" "libibverbs librdmacm" || true
    lacking="could not install InfiniBand's libraries (rdma-core)."
    if [ "$variant" = cuda ]; then
        has_infiniband || fail "$lacking $hint"
    else
        has_infiniband || echo "makelm image: $lacking Going on, as CPU ranks talk over TCP." >&2
    fi
fi
if [ "$variant" = cuda ] && ! can_compile; then
    python="python$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')"
    install_packages "gcc g++ libc6-dev" "gcc gcc-c++" || true
    can_compile || install_packages "lib$python-dev" "$python-devel" || true
    can_compile || fail "torch.compile needs gcc, g++ and Python's headers. $hint"
fi

if [ "$variant" = cpu ]; then
    "$pip" install --no-deps --requirement "$lock"
else
    # With dependencies: torch itself names the CUDA libraries, which the lock leaves out.
    "$pip" install --requirement "$lock" "torch==$torch,!=$torch+cpu"
fi

if ! problems="$("$pip" check)"; then
    # NVIDIA's aarch64 wheel of cuSPARSELt works, but has a platform tag that pip doesn't know.
    if echo "$problems" | grep -v '^nvidia-.* is not supported on this platform$' >&2; then
        fail "the installed packages don't fit together."
    fi
fi
built="$("$home/venv/bin/python" -c 'import torch; print("cuda" if torch.version.cuda else "cpu")')"
[ "$built" = "$variant" ] || fail "pip took a $built build of torch for the $variant image."

# makelm's source is mounted here. Some clusters cannot create mount points in an image.
mkdir -p "$home/source/makelm"
