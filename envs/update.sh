#!/usr/bin/env bash
# Rewrites the pins from pyproject.toml, keeping those that still fit. Needs uv.
# Resolving against a CPU wheel of torch (PIP_FIND_LINKS) and dropping its "+cpu" leaves one lock
# for both builds: the CUDA build of torch pins its own CUDA libraries. Markers are kept, so
# that what is only for Linux, such as DeepSpeed, is not built from source on a Mac.
set -euo pipefail
cd "$(dirname "$0")/.."

compile() {
    local lock=$1
    shift
    touch "$lock"
    "${UV:-uv}" pip compile pyproject.toml --quiet --no-header --no-annotate --python-version 3.11 \
        --python-platform x86_64-manylinux_2_28 --no-strip-markers \
        ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} --output-file "$lock" "$@"
    sed -i -E -e 's/\+cpu( |$)/\1/' -e '/^(nvidia-|cuda-|triton=)/d' "$lock"
}

compile envs/dev.txt --extra dev
compile envs/runtime.txt --constraint envs/dev.txt
compile envs/bench.txt --extra bench --constraint envs/dev.txt
