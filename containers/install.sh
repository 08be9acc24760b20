#!/bin/sh
# Installs the lock into /opt/makelm/venv, for the Dockerfile and the Apptainer definition alike.
# Usage: install.sh cpu|cuda. Optional inputs, none of which stays in the image:
#   /run/secrets/ca    CA bundle        /run/secrets/pip   `export PIP_...=` lines
#   /run/wheels/       local wheels
set -eu

variant="$1"
home=/opt/makelm
lock="$home/runtime.txt"

fail() { echo "makelm image: $*" >&2; exit 1; }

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
cpu)
    "$pip" install --no-deps "torch==$torch+cpu" ||
        fail "could not install torch $torch+cpu for $(uname -m). Set PIP_EXTRA_INDEX_URL to" \
            "PyTorch's CPU wheel index, or PIP_FIND_LINKS to a folder that holds the wheel."
    "$pip" install --no-deps --requirement "$lock"
    ;;
cuda)
    # With dependencies: torch itself names the CUDA libraries, which the lock leaves out.
    "$pip" install --requirement "$lock" "torch==$torch,!=$torch+cpu"
    ;;
*) fail "the variant is cpu or cuda, not '$variant'." ;;
esac

"$pip" check
built="$("$home/venv/bin/python" -c 'import torch; print("cuda" if torch.version.cuda else "cpu")')"
[ "$built" = "$variant" ] || fail "pip took a $built build of torch for the $variant image."

# makelm's source is mounted here. Some clusters cannot create mount points in an image.
mkdir -p "$home/source/makelm"
