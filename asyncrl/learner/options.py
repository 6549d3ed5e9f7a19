"""This module makes Megatron's config objects from our settings and `learner.megatron_args`."""

import copy
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from pydantic import TypeAdapter, ValidationError

from asyncrl.config import Config
from asyncrl.config.load import suggest
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import GENERAL, Architecture, layers_of
from asyncrl.models.family import Layer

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


@dataclass
class LayeredConfig(TransformerConfig):
    """These are Megatron's options for the whole model, and those in which each layer differs."""

    layer_options: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    described: Layer = dataclasses.field(default_factory=lambda: Layer(0))  # by the model's family
    # If only the first numbers of a head are rotated, their products alone get the rope's gain.
    rotary_size: int = 0
    rotary_gain: float = 1.0

    def get_config_for_layer(self, number: int) -> Self:
        """Megatron calls this under `heterogeneous_block_specs`. It counts layers from 1."""
        config = copy.copy(self)
        for name, value in self.layer_options[number - 1].items():
            setattr(config, name, value)
        return config


@dataclass(frozen=True)
class MegatronOptions:
    """These are the options of Megatron's model, optimizer and gradient buffers."""

    transformer: LayeredConfig
    optimizer: OptimizerConfig
    data_parallel: DistributedDataParallelConfig


def megatron_options(
    config: Config, model: Architecture, fast_paths: Collection[str] = ()
) -> MegatronOptions:
    """Translate the settings and the model for Megatron, or raise `ConfigError`."""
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

    shape: dict[str, Any]
    if model.family == GENERAL:  # Megatron builds no layer, so it needs no true sizes.
        shape = {"num_layers": model.layers, "hidden_size": 1, "num_attention_heads": 1}
        extra = {key: value for key, value in extra.items() if not key.startswith("recompute_")}
    else:
        shape = _shape(model) | _layers(model, uses_engine)

    def passed_to(kind: type) -> dict[str, Any]:
        return {key: value for key, value in extra.items() if key in _fields(kind)}

    try:
        transformer = LayeredConfig(
            tensor_model_parallel_size=settings.tensor_parallel,
            pipeline_model_parallel_size=settings.pipeline_parallel,
            context_parallel_size=settings.context_parallel,
            expert_model_parallel_size=settings.expert_parallel,
            expert_tensor_parallel_size=1,
            pipeline_dtype=dtype,
            use_cpu_initialization=config.run.device == "cpu",
            perform_initialization=False,
            transformer_impl="transformer_engine" if uses_engine else "local",
            # Otherwise Transformer Engine's first pass would overwrite the gradient, not add to it.
            disable_parameter_transpose_cache=True,
            calculate_per_token_loss=True,  # sums gradients; we divide when the step closes
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths
            **shape,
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


def rotary_size_of(model: Architecture) -> int:
    """Count the numbers of a head that the rope rotates."""
    return 2 * len(model.rope_frequencies) if model.rope_frequencies else model.head_size


def _shape(model: Architecture) -> dict[str, Any]:
    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }


def _layers(model: Architecture, uses_engine: bool) -> dict[str, Any]:
    """The whole model takes the options of a layer with experts, so that Megatron checks them."""
    layers = layers_of(model)
    options = _layer(model, next((x for x in layers if x.router), layers[0]), uses_engine)
    options["layer_options"] = [_layer(model, layer, uses_engine) for layer in layers]
    # Megatron goes by this when it sums the ranks' gradients for the norms of queries and keys.
    options["qk_layernorm"] = any(layer.qk_norm for layer in layers)
    if len(set(layers)) > 1 or layers[0].router == "biased_sigmoid":
        # With this, a checkpoint also has tensors for each layer, and no axis for the layers.
        options["heterogeneous_block_specs"] = True
        # Otherwise Megatron would expect a bias in every router when a step closes.
        options["moe_router_enable_expert_bias"] = False
    return options


def _layer(model: Architecture, layer: Layer, uses_engine: bool) -> dict[str, Any]:
    options = {
        "ffn_hidden_size": layer.mlp_size,
        "add_qkv_bias": layer.qkv_bias,
        "qk_layernorm": layer.qk_norm,
        "attention_output_gate": layer.gates_attention,
        "layernorm_zero_centered_gamma": layer.offsets_norms,
        "described": layer,
        **_score_scales(model, layer),
    }
    if layer.router is None:
        return options | {"num_moe_experts": None, "moe_grouped_gemm": False}
    is_biased = layer.router == "biased_sigmoid"
    return options | {
        "num_moe_experts": model.experts,
        "moe_grouped_gemm": uses_engine,
        "moe_ffn_hidden_size": layer.mlp_size,
        "moe_shared_expert_intermediate_size": layer.shared_size or None,
        "moe_shared_expert_gate": layer.gates_shared,
        "moe_router_topk": model.experts_per_token,
        "moe_router_score_function": "sigmoid" if is_biased else "softmax",
        "moe_router_pre_softmax": layer.router == "softmax",
        "moe_router_enable_expert_bias": is_biased,
        "moe_router_dtype": "fp32",
        # Balancing the load, by a loss or by moving the bias, would depend on the packing.
        "moe_router_load_balancing_type": "none",
        "moe_router_bias_update_rate": 0.0,
    }


def _score_scales(model: Architecture, layer: Layer) -> dict[str, Any]:
    """Say what multiplies the products of queries and keys, and what only their rotated parts."""
    gain, root = model.rope_gain**2, model.head_size**0.5
    rotary_size = rotary_size_of(model)
    if rotary_size == model.head_size and not layer.latent:
        return {"softmax_scale": gain / root}
    scale = (layer.latent.score_gain if layer.latent else 1) / root
    return {"softmax_scale": scale, "rotary_size": rotary_size, "rotary_gain": gain}


def _stages(layers: int, stages: int) -> list[list[str]] | None:
    """Lay out layers that do not divide evenly. The ends have the vocabulary, and grow last."""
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
