"""DeepSeek-V3 and GLM-4.5 start with dense layers, and go on with routed and shared experts."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from asyncrl.models.architecture import Architecture
from asyncrl.models.families.shared import llama_style
from asyncrl.models.family import Layer, TensorRule, TensorRules

MLP_SIZE_KEYS = ("intermediate_size", "moe_intermediate_size")


def read_config(hf_config: Any, **details: Any) -> Architecture:
    """Read all but the attention's own numbers, which the family passes as `details`."""
    experts, groups = hf_config.n_routed_experts, hf_config.n_group
    has_experts = hf_config.first_k_dense_replace < hf_config.num_hidden_layers
    scoring = getattr(hf_config, "scoring_func", "sigmoid")
    choice = getattr(hf_config, "topk_method", "noaux_tc")
    llama_style.refuse(
        {
            "experts whose weights do not sum to 1": not hf_config.norm_topk_prob,
            f"the scoring_func {scoring}": scoring != "sigmoid",
            f"the topk_method {choice}": choice != "noaux_tc",
            "dense layers among its experts": getattr(hf_config, "moe_layer_freq", 1) != 1,
            "no shared expert": not hf_config.n_shared_experts,
            f"{groups} groups for {experts} experts": not _can_choose(hf_config),
        }
    )
    model = llama_style.read_common_keys(hf_config, hf_config.moe_intermediate_size)
    details["dense_layers"] = min(hf_config.first_k_dense_replace, model.layers)
    details["dense_size"] = hf_config.intermediate_size
    details["sparse"] = {
        "shared_size": hf_config.n_shared_experts * model.mlp_size,
        "expert_groups": groups,
        "chosen_groups": hf_config.topk_group,
        "router_gain": hf_config.routed_scaling_factor,
    }
    return structs.replace(
        model,
        experts=experts if has_experts else 0,
        experts_per_token=hf_config.num_experts_per_tok if has_experts else 0,
        normalizes_experts=True,
        details=details,
    )


def layers(model: Architecture, **attention: Any) -> list[Layer]:
    """Describe the layers. `attention` holds the fields of `Layer` that all of them have."""
    dense, count = Layer(model.details["dense_size"], **attention), model.details["dense_layers"]
    sparse = replace(
        dense, mlp_size=model.mlp_size, router="biased_sigmoid", **model.details["sparse"]
    )
    return [dense] * count + [sparse] * (model.layers - count)


def layer_tensors(model: Architecture, layer: Layer) -> TensorRules:
    rules = llama_style.layer_tensors(model, layer)
    if layer.router:
        bias, shared = {"mlp.gate.e_score_correction_bias": (model.experts,)}, "mlp.shared_experts"
        rules["mlp.router.expert_bias"] = TensorRule(bias, is_buffer=True, is_float32=True)
        rules |= llama_style.mlp_tensors(model, layer.shared_size, shared, shared)
    return rules


def _can_choose(hf_config: Any) -> bool:
    """Groups must be equal and have two experts, and the chosen groups must have enough."""
    groups, chosen = hf_config.n_group, hf_config.topk_group
    if not (groups and chosen and chosen <= groups):
        return False
    size, spare = divmod(hf_config.n_routed_experts, groups)
    return size >= 2 and not spare and chosen * size >= hf_config.num_experts_per_tok
