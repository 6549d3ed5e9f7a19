#!/usr/bin/env bash
# Write the two lock files anew, from the newest versions that the requirements allow.
# Run this with Python 3.11, the oldest that asyncrl supports, and then run the tests.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/scripts/setup.sh"
cd "$root/scripts"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# pins ENVIRONMENT. torch chooses its own CUDA libraries, and pyproject.toml chooses Megatron.
pins() {
    echo "# scripts/lock.sh wrote this file. It has every package's version, and names no index."
    "$1/bin/python" -m pip list --format freeze | sed 's/+.*//' |
        grep -viE '^(asyncrl|pip|megatron.core|triton|(nvidia|cuda).*)=='
}

install "$scratch/main" --no-compile -c constraints.txt hatchling editables "$root[dev]"
{ pins "$scratch/main" && grep -E '^(triton|megatron-core)==' constraints.txt; } >lock.txt
install "$scratch/sglang" --no-compile -r sglang-cpu.txt
pins "$scratch/sglang" >sglang-cpu-lock.txt
