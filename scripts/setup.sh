# Functions that create the checkout's environments. Sourced by run, test and the benchmarks,
# with $root set to the checkout. Set PYTHON to choose the interpreter.

# once STAMP COMMAND...: run COMMAND, unless it has succeeded since the requirements last changed.
once() {
    local stamp=$1 wanted
    shift
    wanted=$({ echo "$root"; cat "$root/pyproject.toml" "$root"/scripts/*.txt; } | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    local log
    log=$(mktemp)
    echo "Installing into $(dirname "$stamp"). This takes a few minutes, once." >&2
    if ! "$@" >"$log" 2>&1; then
        tail -n 30 "$log" >&2
        echo "The install failed. Its whole output is in $log" >&2
        exit 1
    fi
    rm "$log"
    echo "$wanted" >"$stamp"
}

# install ENVIRONMENT PIP_ARGUMENTS...
install() {
    local environment=$1 python=${PYTHON:-python3}
    shift
    if [ ! -x "$environment/bin/pip" ]; then
        "$python" -c 'import sys; sys.exit("asyncrl needs Python 3.11 or newer; set PYTHON." if sys.version_info < (3, 11) else 0)' &&
            "$python" -m venv "$environment" || return
    fi
    "$environment/bin/python" -m pip install "$@"
}

# install_checkout [EXTRAS]. The build tools come first, since pip would not lock those itself.
install_checkout() {
    local locked=(install "$root/.venv" -c "$root/scripts/lock.txt")
    "${locked[@]}" setuptools hatchling editables &&
        "${locked[@]}" --no-build-isolation -e "$root${1:-}"
}

# Pillow comes along, because no setting tells whether the data has images.
setup_asyncrl() {
    once "$root/.venv/installed" install_checkout "[images]"
}

setup_dev_tools() {
    once "$root/.venv/installed-dev" install_checkout "[dev]"
}

# setup_extra NAME
setup_extra() {
    once "$root/.venv/installed-$1" install_checkout "[$1]"
}

# setup_sglang [cpu|cuda]. SGLang gets an environment of its own for each device: it pins other
# versions, and on a CPU its torchvision breaks transformers for every other program.
setup_sglang() {
    local device=${1:-cpu} environment=$root/.venv-sglang
    [ "$device" = cpu ] || environment+=-$device
    once "$environment/installed" "install_sglang_for_$device" "$environment"
    export ASYNCRL_SGLANG_PYTHON=$environment/bin/python
}

install_sglang_for_cuda() {
    install "$1" sglang==1.0.1
}

install_sglang_for_cpu() {
    install "$1" --no-compile -r "$root/scripts/sglang-cpu-lock.txt" &&
        install "$1" --no-compile --no-deps -r "$root/scripts/sglang-cpu-no-deps.txt"
}

# The packages of the tests' emulated GPU: Triton, and Transformer Engine's Python without its
# compiled parts. Each has a folder of its own, because Megatron uses them wherever it finds them.
setup_emulated_gpu() {
    export ASYNCRL_TEST_GPU_PACKAGES=$root/.venv/emulated-gpu
    once "$root/.venv/installed-emulated-gpu" install_emulated_gpu "$ASYNCRL_TEST_GPU_PACKAGES"
}

install_emulated_gpu() {
    local pip=(install "$root/.venv" --upgrade --no-deps -c "$root/scripts/lock.txt")
    "${pip[@]}" --target "$1/triton" triton &&
        "${pip[@]}" --target "$1/engine" -r "$root/scripts/emulated-engine.txt"
}

# The newer of the two supported Megatron versions, for tests to put first on their path.
setup_second_megatron() {
    once "$root/.venv/installed-megatron-0.19" install "$root/.venv" --upgrade --no-deps \
        --ignore-requires-python --target "$root/.venv/megatron-0.19" megatron-core==0.19.2
    export ASYNCRL_TEST_MEGATRON=$root/.venv/megatron-0.19
}
