"""This module names the tensors of multi-head latent attention, as DeepSeek stores them."""

from asyncrl.models.architecture import Architecture
from asyncrl.models.family import LatentShape, TensorRule, TensorRules


def tensors(model: Architecture, shape: LatentShape) -> TensorRules:
    """All heads use the narrowing projections, so tensor parallelism leaves those whole."""
    hidden, rank = model.hidden_size, shape.key_value_rank
    queries, values = model.heads * model.head_size, model.heads * shape.value_size
    keys = model.heads * (model.head_size - shape.rotary_size)
    rules = {
        "key_value_down.weight": TensorRule(
            {"kv_a_proj_with_mqa.weight": (rank + shape.rotary_size, hidden)}
        ),
        "key_value_norm.weight": TensorRule({"kv_a_layernorm.weight": (rank,)}),
        "key_value_up.weight": TensorRule({"kv_b_proj.weight": (keys + values, rank)}, "rows"),
        "linear_proj.weight": TensorRule({"o_proj.weight": (hidden, values)}, "columns"),
    }
    if query_rank := shape.query_rank:
        rules["query_down.weight"] = TensorRule({"q_a_proj.weight": (query_rank, hidden)})
        rules["query_norm.weight"] = TensorRule({"q_a_layernorm.weight": (query_rank,)})
        rules["query_up.weight"] = TensorRule({"q_b_proj.weight": (queries, query_rank)}, "rows")
    else:
        rules["query_up.weight"] = TensorRule({"q_proj.weight": (queries, hidden)}, "rows")
    return {name: rule.with_prefix("self_attn.") for name, rule in rules.items()}
