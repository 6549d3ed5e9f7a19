"""Transformer Engine's parameter names, as Megatron's layer specs give them."""

import pytest

from asyncrl.config.schema import ModelSettings
from asyncrl.learner.names import rule_for
from asyncrl.models.architecture import tensor_shapes
from asyncrl.models.source import open_source

ATTENTION = ["linear_qkv.layer_norm_weight", "linear_qkv.weight", "linear_proj.weight"]
QK_NORMS = ["q_layernorm.weight", "k_layernorm.weight"]
DENSE = ["mlp.linear_fc1.layer_norm_weight", "mlp.linear_fc1.weight", "mlp.linear_fc2.weight"]
GROUPED = [f"mlp.experts.linear_fc{side}.weight{expert}" for side in (1, 2) for expert in (0, 1)]
ENDS = ["embedding.word_embeddings.weight", "decoder.final_layernorm.weight", "output_layer.weight"]


@pytest.mark.parametrize(
    ("family", "attention", "mlp"),
    [
        ("qwen2", ["linear_qkv.bias"], DENSE),
        ("moe", QK_NORMS, ["pre_mlp_layernorm.weight", "mlp.router.weight", *GROUPED]),
    ],
)
def test_two_stages_and_two_expert_groups_cover_the_model(models, family, attention, mlp):
    model = open_source(ModelSettings(path=str(models[family]))).architecture
    in_layer = [f"self_attention.{name}" for name in ATTENTION + attention] + mlp
    names = ENDS + [f"decoder.layers.0.{name}" for name in in_layer]
    places = [(layer, expert) for layer in (0, 1) for expert in (0, 2)]
    rules = [rule_for(name, model, *place) for name in names for place in places]
    assert {name for rule in rules for name in rule.names} == set(tensor_shapes(model))


@pytest.mark.parametrize(
    ("name", "split", "modules"),
    [
        ("self_attention.linear_qkv.layer_norm_weight", "none", ["input_layernorm"]),
        ("mlp.linear_fc1.layer_norm_weight", "none", ["post_attention_layernorm"]),
        ("mlp.experts.linear_fc2.weight11", "experts", ["mlp.experts.27.down_proj"]),
        (
            "mlp.experts.linear_fc1.weight0",
            "experts",
            ["mlp.experts.16.gate_proj", "mlp.experts.16.up_proj"],
        ),
    ],
)
def test_fused_parameters(models, name, split, modules):
    model = open_source(ModelSettings(path=str(models["moe"]))).architecture
    rule = rule_for(f"decoder.layers.1.{name}", model, first_layer=4, first_expert=16)
    assert rule.split == split
    assert rule.names == [f"model.layers.5.{module}.weight" for module in modules]
