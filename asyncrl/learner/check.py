"""This module finds out, before any rank starts, whether the learner can take its settings."""

import importlib.metadata
import subprocess
import sys

import msgspec

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import Architecture, check_tensor_parallel, layers_of

TESTED_VERSIONS = ("0.16.1", "0.19.")
TIMEOUT_S = 600


def check_learner(config: Config, model: Architecture) -> list[str]:
    """Raise `ConfigError` if the ranks could not start, and otherwise return warnings."""
    settings = config.learner
    check_tensor_parallel(model, "learner.tensor_parallel", settings.tensor_parallel)
    if settings.pipeline_parallel > model.layers:
        raise ConfigError(
            f"learner.pipeline_parallel={settings.pipeline_parallel} is more than the model's "
            f"{model.layers} layers."
        )
    if settings.context_parallel > 1 and any(layer.linear for layer in layers_of(model)):
        raise ConfigError(
            "learner.context_parallel cannot split linear attention, whose state runs through a "
            "whole sequence. Use learner.tensor_parallel, or recompute activations."
        )
    _check_experts(config, model)
    if settings.kernels == "transformer_engine" and (
        config.run.device == "cpu" or config.lora.rank
    ):
        raise ConfigError("learner.kernels=transformer_engine needs a GPU, and no LoRA.")
    options = settings.megatron_args
    can_offload = config.run.device == "cuda" and options.get("use_distributed_optimizer")
    if options.get("optimizer_cpu_offload") and not (can_offload and settings.dtype == "bfloat16"):
        raise ConfigError(
            "learner.megatron_args.optimizer_cpu_offload needs a GPU, bfloat16, and "
            "use_distributed_optimizer."
        )
    if options.get("moe_permute_fusion") and config.run.device == "cpu":
        raise ConfigError("learner.megatron_args.moe_permute_fusion needs a GPU.")
    if settings.megatron_args:
        _check_megatron_args(config, model)
    warnings = []
    version = importlib.metadata.version("megatron-core")
    if not version.startswith(TESTED_VERSIONS):
        warnings.append(
            f"megatron-core {version} is untested; asyncrl is made for 0.16.1 and 0.19."
        )
    if options.get("moe_permute_fusion") and settings.kernels == "torch":
        warnings.append(
            "learner.megatron_args.moe_permute_fusion needs Transformer Engine's layers."
        )
    if options.get("bucket_size") is not None:
        warnings.append(
            "learner.megatron_args.bucket_size has no effect, because the gradient is reduced "
            "only once, when a step closes. Remove it."
        )
    return warnings


def _check_experts(config: Config, model: Architecture) -> None:
    settings = config.learner
    if not model.experts and (settings.expert_parallel > 1 or settings.replay_routing):
        key = "replay_routing" if settings.replay_routing else "expert_parallel"
        raise ConfigError(f"learner.{key} is set, but the model has no experts.")
    in_stage = settings.ranks // settings.pipeline_parallel
    if model.experts % settings.expert_parallel or in_stage % settings.expert_parallel:
        raise ConfigError(
            f"learner.expert_parallel={settings.expert_parallel} must divide the model's "
            f"{model.experts} experts, and the {in_stage} ranks of a pipeline stage."
        )
    if settings.replay_routing:
        if config.rollout.engine != "sglang" or model.experts > 256:
            raise ConfigError("learner.replay_routing needs SGLang, and at most 256 experts.")
        recomputed = settings.megatron_args.get("recompute_modules")
        if isinstance(recomputed, list) and "moe" in recomputed:
            raise ConfigError("With learner.replay_routing, recompute whole layers, and not moe.")


def _check_megatron_args(config: Config, model: Architecture) -> None:
    # The check runs in its own process, because Megatron on a CPU patches the caller's torch.
    result = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgspec.json.encode([config.model_dump_json(), model]),
        capture_output=True,
        timeout=TIMEOUT_S,
    )
    if result.returncode:
        raise ConfigError(result.stderr.decode().strip().rpartition("\n")[2])


def _build_options() -> None:
    from asyncrl.learner.setup import prepare_megatron

    text, model = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, Architecture])
    config = Config.model_validate_json(text)
    config.learner.kernels = "torch"
    prepare_megatron("cpu")  # a login node may be unable to load the GPU's libraries
    from asyncrl.learner.options import megatron_options

    try:
        megatron_options(config, model)
    except ConfigError as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    _build_options()
