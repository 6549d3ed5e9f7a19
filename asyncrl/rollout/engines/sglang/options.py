"""This module chooses the SGLang server's Python, options and environment, and checks them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.config.load import suggest
from asyncrl.config.schema import longest_response
from asyncrl.errors import ConfigError
from asyncrl.role import ModelFacts

SCRIPT = Path(__file__).parent / "boot" / "serve_sglang.py"
TESTED_VERSION = "1.0.1"
SPARE_CONTEXT = 8  # SGLang refuses an input that comes within 6 tokens of the context's end
CHECK_TIMEOUT_S = 600
# These choose experts inside their kernels, so SGLang would report expert 0 for every token.
HIDING_MOE_BACKENDS = ("flashinfer_trtllm", "flashinfer_mxfp4", "experimental_sgl_trtllm")
LIST_PACKAGES = """
import importlib.metadata, json
found = reversed(list(importlib.metadata.distributions()))
print(json.dumps({str(x.name).lower().replace("_", "-"): x.version for x in found}))
"""

# For each reason to refuse an option, these are the starts of the field names that it covers.
REFUSED = {
    "asyncrl sets it": (
        "model_path tokenizer host port nccl_port dist_init_addr device dtype tp_size config "
        "api_key admin_api_key random_seed weight_version load_format skip_tokenizer_init "
        "incremental_streaming_output json_model_override_args context_length "
        "enable_return_routed_experts stream_interval"
    ),
    "asyncrl lays out the servers; use rollout.replicas and rollout.tensor_parallel": (
        "dp_size pp_size nnodes node_rank use_ray grpc_mode disaggregation encoder_only"
    ),
    "the sampler would differ from the policy that the learner scores": (
        "preferred_sampling_params allow_auto_truncate quantization speculative enable_lora lora "
        "is_embedding"
    ),
    "asyncrl processes the images itself; use data.image_args": (
        "mm_process mm_processor mm_preprocess mm_feature_transport image_processor "
        "disable_fast_image_processor"
    ),
}


def interpreter(config: Config) -> str:
    """Return the Python that runs SGLang."""
    chosen = config.rollout.sglang_python or os.environ.get("ASYNCRL_SGLANG_PYTHON")
    return os.path.expanduser(chosen or sys.executable)


def server_options(
    config: Config,
    model: ModelFacts,
    model_files: Path,
    seed: int,
    for_model: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the server's options by field name.

    The options in `for_model` replace the usual ones, and `rollout.sglang_args` replace both.
    """
    rollout = config.rollout
    options: dict[str, Any] = {
        "model_path": str(model_files),
        "load_format": "dummy",  # the first real weights are the learner's
        "device": config.run.device,
        "dtype": rollout.dtype,
        "tp_size": rollout.tensor_parallel,
        "host": "127.0.0.1",
        "random_seed": seed,
        "skip_tokenizer_init": True,  # only ids travel
        "incremental_streaming_output": True,  # or each chunk would repeat all earlier ones
        "grammar_backend": "none",
        "schedule_policy": "lpm",  # computes a group's prompt once, even on its first arrival
        # When the cache is short, the latest deadlines wait, or are taken out again.
        "enable_priority_scheduling": True,
        "schedule_low_priority_values_first": True,
        "retraction_policy": "priority",
        "disable_priority_preemption": True,
        "max_running_requests": rollout.max_running,
        "sleep_on_idle": True,  # or an idle server spins on a core
        "skip_server_warmup": True,
        "enable_return_routed_experts": config.learner.replay_routing,
        # With overlap, a token that is in flight at a pause gets the next version's label.
        "disable_overlap_schedule": config.weights.cache == "keep",
        "log_level_http": "warning",
    }
    if config.run.device == "cuda" and config.learner.replay_routing:
        options["moe_runner_backend"] = "triton"  # on Blackwell, the default hides its routes
    if config.run.device == "cpu":
        longest = model.longest_prompt + longest_response(config) + SPARE_CONTEXT
        options |= {
            "attention_backend": "torch_native",
            "sampling_backend": "pytorch",
            # The torch attention would misread a separate cache for layers with a window.
            "disable_hybrid_swa_memory": True,
            # If this were unset, the cache would take most of the machine's memory.
            "max_total_tokens": max(2 * longest, min(rollout.max_running * longest, 32768)),
        }
    options |= for_model or {}
    options |= {_field(key): value for key, value in rollout.sglang_args.items()}
    options.pop("enable_http2", None)  # the HTTP/2 server would not take our socket
    return options


def as_arguments(options: dict[str, Any]) -> list[str]:
    """Spell options as a command line."""
    arguments = []
    for key, value in options.items():
        if value is True:
            arguments.append(_option(key))
        elif isinstance(value, list):
            arguments += [_option(key), *map(str, value)]
        elif isinstance(value, dict):
            arguments.append(f"{_option(key)}={json.dumps(value)}")
        elif value is not False and value is not None:
            arguments.append(f"{_option(key)}={value}")
    return arguments


def server_environment(config: Config) -> dict[str, str]:
    environment = os.environ | {
        "SGLANG_HOST_IP": "127.0.0.1",  # or SGLang finds its address through a public DNS server's
        # The learner's log-probabilities also include the temperature.
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        "SGLANG_TIMEOUT_KEEP_ALIVE": "3600",  # or SGLang closes a connection just as we reuse it
        "SGLANG_MAMBA_CONV_DTYPE": config.rollout.dtype,  # or bfloat16, whatever the model's dtype
        "HF_HUB_OFFLINE": "1",
    }
    # SGLang compiles kernels with the ninja that pip put beside its Python. No link is resolved,
    # because a virtual environment's interpreter is one.
    tools = os.path.dirname(shutil.which(interpreter(config)) or interpreter(config))
    environment["PATH"] = os.pathsep.join(
        filter(None, [tools, environment.get("PATH", os.defpath)])
    )
    # Or SGLang starts its workers through a script in $TMPDIR, and /dev/shm is often noexec.
    environment.setdefault("SGLANG_NUMA_BIND_V2", "0")
    # A group's requests share their images' embeddings, which SGLang does not keep on every GPU.
    environment.setdefault("SGLANG_VLM_CACHE_SIZE_MB", "100")
    # Without bytecode, each server process compiles all of SGLang at every start.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment.pop("SGLANG_RUST_SERVER", None)  # the Rust server would not take our socket
    environment.pop("SGLANG_USE_CPU_ENGINE", None)
    if config.run.device == "cpu":
        environment |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1"}
        if config.rollout.tensor_parallel > 1:
            # SGLang wants a NUMA node for each rank, unless it is given a core for each.
            cores = [str(rank) for rank in range(config.rollout.tensor_parallel)]
            environment.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(cores))
    return environment


def check_sglang(config: Config, runs_here: bool = True, may_lack: bool = False) -> list[str]:
    """Raise if the server could not start with these settings, and return any warnings.

    Unless the run will use this very installation, one for another device is only a warning.
    With `may_lack`, so is none at all.
    """
    _check_settings(config)
    python, warnings = interpreter(config), []
    try:
        packages = json.loads(_last_line([python, "-c", LIST_PACKAGES], config))
        version = packages["sglang"]
    except (OSError, subprocess.SubprocessError, ValueError, KeyError):
        problem = (
            f"rollout.engine=sglang, but {python} has no SGLang. Install asyncrl's sglang extra, "
            "or set rollout.sglang_python to a Python that has it."
        )
        if may_lack:
            return [f"On this machine: {problem}"]
        raise ConfigError(problem) from None
    has_kernels = "sglang-kernel" in packages and not packages.get("torch", "").endswith("+cpu")
    if config.run.device == "cuda" and not has_kernels:
        problem = (
            f"the SGLang of {python} is built for a CPU: a run on GPUs needs sglang-kernel and a "
            "CUDA build of torch. Start the run with ./run, install asyncrl's sglang extra, or "
            "name another Python in rollout.sglang_python."
        )
        if runs_here:
            raise ConfigError(f"run.device is cuda, but {problem}")
        warnings.append(f"On this machine, {problem}")
    if config.rollout.sglang_args:
        _check_arguments(config)
    if "enable_http2" in map(_field, config.rollout.sglang_args):
        warnings.append("enable_http2 is not passed on to SGLang, since asyncrl speaks HTTP/1.1.")
    if version != TESTED_VERSION:
        warnings.append(f"SGLang {version} is untested; asyncrl is made for {TESTED_VERSION}.")
    return warnings


def implemented_architectures(config: Config) -> list[str] | None:
    """List the architectures that SGLang has its own code for. Return None if that is no limit.

    It is none if the user has chosen another implementation, or if SGLang is not on this machine.
    """
    if "model_impl" in map(_field, config.rollout.sglang_args):
        return None
    command = [interpreter(config), str(SCRIPT.with_name("model_modules.py"))]
    try:
        return list(json.loads(_last_line(command, config)))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None  # `check_sglang` reports a missing SGLang.


def _check_settings(config: Config) -> None:
    """Make the checks for which SGLang need not be installed."""
    for key in config.rollout.sglang_args:
        _refuse_if_unsafe(key, _field(key))
    backend = {_field(key): x for key, x in config.rollout.sglang_args.items()}.get(
        "moe_runner_backend", "triton"
    )
    if config.learner.replay_routing and backend in HIDING_MOE_BACKENDS:
        raise ConfigError(
            f"learner.replay_routing needs the experts that SGLang chose, and its MoE backend "
            f"{backend} does not report them. Use triton or flashinfer_trtllm_routed."
        )
    overlaps = [
        x for key, x in config.rollout.sglang_args.items() if "overlap_schedule" in _field(key)
    ]
    if config.weights.cache == "keep" and not all(overlaps):
        raise ConfigError("weights.cache=keep needs SGLang's disable_overlap_schedule.")


def _check_arguments(config: Config) -> None:
    given = config.rollout.sglang_args
    command = [interpreter(config), str(SCRIPT), "--check", *as_arguments(given)]
    try:
        answer = json.loads(_last_line(command, config))
    except subprocess.SubprocessError as error:
        reason = str(getattr(error, "stderr", None) or error).strip().rpartition("\n")[2]
        raise ConfigError(f"SGLang could not check rollout.sglang_args: {reason}") from None
    fields = answer["options"]
    for key in given:
        if _option(key) not in fields:
            hint = suggest(_field(key), map(_field, fields))
            raise ConfigError(f"rollout.sglang_args: SGLang has no option {key}.{hint}")
        _refuse_if_unsafe(key, fields[_option(key)])  # an option may have several names
    if answer["problem"]:
        raise ConfigError(f"rollout.sglang_args: {answer['problem']}.")


def _refuse_if_unsafe(key: str, field: str) -> None:
    for reason, names in REFUSED.items():
        if any(field == name or field.startswith(f"{name}_") for name in names.split()):
            raise ConfigError(f"rollout.sglang_args.{key} is refused: {reason}.")


def _last_line(command: list[str], config: Config) -> str:
    result = subprocess.run(
        command,
        env=server_environment(config),
        capture_output=True,
        text=True,
        check=True,
        timeout=CHECK_TIMEOUT_S,
    )
    return result.stdout.strip().rpartition("\n")[2]


def _field(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _option(key: str) -> str:
    return "--" + _field(key).replace("_", "-")
