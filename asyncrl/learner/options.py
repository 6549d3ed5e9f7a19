"""Megatron's three config objects, from our settings and `learner.megatron_args`."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from pydantic import TypeAdapter, ValidationError

from asyncrl.config import Config
from asyncrl.config.load import suggest
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import Architecture

# Most of Megatron's hundreds of options change the model, the loss, or when gradients are reduced,
# and would silently train another policy than the one that samples. These do none of that.
PASSED_THROUGH: dict[str, Any] = {
    "sequence_parallel": bool,
    "recompute_granularity": str | None,
    "recompute_method": str | None,
    "recompute_num_layers": int | None,
    "recompute_modules": list[str] | None,
    "moe_permute_fusion": bool,
    "num_layers_in_first_pipeline_stage": int | None,
    "num_layers_in_last_pipeline_stage": int | None,
    "batch_p2p_comm": bool,
    "batch_p2p_sync": bool,
    "deallocate_pipeline_outputs": bool,
    "deterministic_mode": bool,
    "bias_activation_fusion": bool,
    "bias_dropout_fusion": bool,
    "adam_eps": float,
    "use_distributed_optimizer": bool,
    "optimizer_cpu_offload": bool,
    "optimizer_offload_fraction": float,
    "overlap_cpu_optimizer_d2h_h2d": bool,
    "bucket_size": int | None,  # has no effect, and `check_learner` says so
}
# The fast paths that Megatron has an option for.
FUSION_OPTIONS = {
    "swiglu": "bias_activation_fusion",
    "rope": "apply_rope_fusion",
    "moe_permutation": "moe_permute_fusion",
}


@dataclass(frozen=True)
class MegatronOptions:
    transformer: TransformerConfig
    optimizer: OptimizerConfig
    data_parallel: DistributedDataParallelConfig


def megatron_options(
    config: Config, model: Architecture, fast_paths: Collection[str] = ()
) -> MegatronOptions:
    settings = config.learner
    extra = {key: _checked(key, value) for key, value in settings.megatron_args.items()}
    dtype = getattr(torch, settings.dtype)
    precision = {
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    uses_engine = settings.kernels == "transformer_engine"
    if config.run.device == "cuda":
        extra |= {option: name in fast_paths for name, option in FUSION_OPTIONS.items()}
    if model.experts and settings.tensor_parallel > 1:
        extra["sequence_parallel"] = True  # or each of those ranks would route every token
    if not any(key.startswith("num_layers_in_") for key in extra):
        extra["pipeline_model_parallel_layout"] = _stages(model.layers, settings.pipeline_parallel)
    if extra.get("optimizer_cpu_offload"):
        extra.setdefault("optimizer_offload_fraction", 1.0)

    def passed_to(kind: type) -> dict[str, Any]:
        return {key: value for key, value in extra.items() if key in _fields(kind)}

    try:
        transformer = TransformerConfig(
            tensor_model_parallel_size=settings.tensor_parallel,
            pipeline_model_parallel_size=settings.pipeline_parallel,
            context_parallel_size=settings.context_parallel,
            expert_model_parallel_size=settings.expert_parallel,
            expert_tensor_parallel_size=1,
            pipeline_dtype=dtype,
            use_cpu_initialization=config.run.device == "cpu",
            perform_initialization=False,
            transformer_impl="transformer_engine" if uses_engine else "local",
            moe_grouped_gemm=uses_engine and model.experts > 0,
            # Or Transformer Engine's first pass would overwrite the gradient, and not add to it.
            disable_parameter_transpose_cache=True,
            calculate_per_token_loss=True,  # sums gradients; we divide when the step closes
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths
            **_shape(model),
            **_experts(model),
            **precision,
            **passed_to(TransformerConfig),
        )
        optimizer = OptimizerConfig(
            optimizer="adam",
            lr=0.0,  # the trainer sets the real rate
            loss_scale=1.0 if precision["fp16"] else None,  # the trainer scales the loss
            **precision,
            **passed_to(OptimizerConfig),
        )
        data_parallel = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, **passed_to(DistributedDataParallelConfig)
        )
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"learner.megatron_args: Megatron refuses them: {error}") from None
    if optimizer.optimizer_cpu_offload:
        # Offloading goes by the code of this option, whose check fails without Transformer Engine.
        optimizer.use_precision_aware_optimizer = True
        optimizer.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True
    return MegatronOptions(transformer, optimizer, data_parallel)


def _shape(model: Architecture) -> dict[str, Any]:
    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.mlp_size,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": model.qkv_bias,
        "qk_layernorm": model.qk_norm,
        "softmax_scale": model.rope_gain**2 / model.head_size**0.5,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }


def _experts(model: Architecture) -> dict[str, Any]:
    if not model.experts:
        return {}
    return {
        "num_moe_experts": model.experts,
        "moe_ffn_hidden_size": model.mlp_size,
        "moe_router_topk": model.experts_per_token,
        "moe_router_pre_softmax": not model.normalizes_experts,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",  # its loss would depend on the packing
    }


def _stages(layers: int, stages: int) -> list[list[str]] | None:
    """Unless they divide evenly. The ends, which also have the vocabulary, are the last to grow."""
    each, spare = divmod(layers, stages)
    if not spare:
        return None
    layout = [["decoder"] * each for _ in range(stages)]
    for stage in [*range(1, stages - 1), 0][:spare]:
        layout[stage].append("decoder")
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return layout


def _fields(*kinds: type) -> set[str]:
    return {field.name for kind in kinds for field in dataclasses.fields(kind)}


def _checked(key: str, value: Any) -> Any:
    if key in PASSED_THROUGH:
        try:
            return TypeAdapter(PASSED_THROUGH[key]).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ConfigError(f"learner.megatron_args.{key}: {problem}, not {value!r}.") from None
    if key in _fields(TransformerConfig, OptimizerConfig, DistributedDataParallelConfig):
        raise ConfigError(
            f"learner.megatron_args.{key} is refused: asyncrl sets it, or it could change the "
            f"gradient. These pass through: {', '.join(PASSED_THROUGH)}."
        )
    hint = suggest(key, PASSED_THROUGH)
    raise ConfigError(f"learner.megatron_args: Megatron has no option {key}.{hint}")
