"""These tests compare Qwen3.5, DeepSeek-V3 and GLM-4.5 on Megatron's layers with transformers."""

import copy

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import open_source, save_model_files
from tests.learner import on_ranks
from tests.learner.common import (
    CP2,
    DISTRIBUTED_OPTIMIZER,
    DP2,
    EP2,
    PP2,
    RECOMPUTE,
    SEQUENCE_PARALLEL,
    TP2,
    follow_with_peft,
    make_step,
)
from tests.learner.test_parity import short
from tests.learner.todays import ROUTER_BIAS, assert_matches, check, load, told_random_routes
from tests.support import reference
from tests.support.todays_models import make_todays_model

pytestmark = pytest.mark.slow

WITH_EXPERTS = ["qwen3_5_moe", "deepseek_v3", "moonlight", "glm4_moe"]
SELECTIVE = "learner.megatron_args.recompute_granularity=selective"
IN_FLOAT32 = (ROUTER_BIAS, "linear_attn.A_log", "linear_attn.norm.weight")


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


@pytest.mark.parametrize("shares", ["true", "false"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, [split]) for name in ["qwen3_5", *WITH_EXPERTS] for split in (TP2, PP2)),
        *((name, [DP2, EP2]) for name in WITH_EXPERTS),
    ],
    ids=short,
)
def test_matches_transformers(train, todays, name, layout, shares):
    check(train, todays(name), [*layout, f"learner.share_prefixes={shares}"])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5_text", [TP2, SEQUENCE_PARALLEL, SELECTIVE]),
        ("qwen3_5_moe_text", [TP2, EP2, *RECOMPUTE]),
        ("deepseek_v3", [CP2, EP2, SELECTIVE]),
        extended("qwen3_5_text", []),
        extended("moonlight", [TP2, EP2, *RECOMPUTE]),
        extended("glm4_moe", [CP2, *RECOMPUTE]),
        extended("qwen3_5_moe", [TP2, PP2, EP2]),
    ],
    ids=short,
)
def test_other_layouts_and_recomputation(train, todays, name, layout):
    check(train, todays(name), layout)


def test_a_stage_with_only_linear_attention(train, tmp_path):
    """Published models have three such layers for each with full attention."""
    kinds, steps = ["linear_attention"] * 3 + ["full_attention"], [make_step(1)]
    folder = make_todays_model(tmp_path, "qwen3_5_moe_text", layer_types=kinds)
    assert_matches(folder, steps, train(folder, [PP2], steps))


@pytest.mark.parametrize(
    "changes",
    [
        {"first_k_dense_replace": 4},  # Without experts there is no sequence parallelism.
        extended({"first_k_dense_replace": 0}),
    ],
    ids=["dense", "sparse"],
)
def test_latent_attention_in_layers_that_are_all_alike(train, tmp_path, changes):
    check(train, make_todays_model(tmp_path, "deepseek_v3", **changes), [TP2])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5_moe", [TP2, EP2]),
        ("deepseek_v3", [PP2, *RECOMPUTE]),
        ("glm4_moe", [TP2, EP2]),
        extended("moonlight", [CP2]),
    ],
    ids=short,
)
def test_tokens_go_to_the_samplers_experts(train, todays, name, layout):
    rounds = make_step(1)
    told = told_random_routes(todays(name), rounds, known_tokens=20)  # The learner routes the rest.
    results = train(todays(name), [*layout, "learner.replay_routing=true"], [rounds])
    assert_matches(todays(name), [rounds], results, model=told)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("qwen3_5_moe", [TP2, EP2, DISTRIBUTED_OPTIMIZER], [PP2]),
        ("deepseek_v3", [PP2], [TP2, EP2]),
        ("glm4_moe", [DP2, EP2, DISTRIBUTED_OPTIMIZER], [TP2]),
        extended("qwen3_5", [DP2, DISTRIBUTED_OPTIMIZER], [TP2, DISTRIBUTED_OPTIMIZER]),
        extended("moonlight", [TP2], []),
    ],
    ids=short,
)
def test_resumes_in_another_layout(train, todays, tmp_path, name, before, after):
    """The resumed ranks read no model file, so their buffers can only come from the checkpoint."""
    folder, steps = todays(name), [make_step(1), make_step(2)[:1]]
    results = train(folder, before, steps[:1], save=tmp_path)
    results += train(folder, after, steps[1:], load=tmp_path)
    assert_matches(folder, steps, results, compare_gradients=False)


@pytest.mark.parametrize("layout", [[DP2, DISTRIBUTED_OPTIMIZER], extended([TP2])], ids=short)
def test_float32_parameters_among_16_bit_ones_resume_exactly(train, todays, tmp_path, layout):
    folder, settings = todays("qwen3_5_text"), [*layout, "learner.dtype=bfloat16"]
    steps = [make_step(1)[:1], make_step(2)[:1]]
    unbroken = train(folder, settings, steps)
    train(folder, settings, steps[:1], save=tmp_path)
    (resumed,) = train(folder, settings, steps[1:], load=tmp_path)
    rates = [result["weights"]["model.layers.0.linear_attn.A_log"] for result in unbroken]
    assert (rates[0] - rates[1]).abs().min() > 0
    assert reference.largest_difference(resumed["weights"], unbroken[1]["weights"]) == 0


def as_published(source, folder):
    """Copy a model in bfloat16, except for the tensors that published models keep in float32."""
    save_model_files(open_source(ModelSettings(path=str(source))), folder)
    tensors = load_file(source / "model.safetensors")
    tensors = {
        name: x if name.endswith(IN_FLOAT32) else x.bfloat16() for name, x in tensors.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return tensors


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5", [PP2]),
        ("qwen3_5_moe", [TP2, EP2]),
        ("deepseek_v3", [TP2]),
        ("moonlight", [DP2, EP2]),
        ("glm4_moe", [PP2]),
    ],
    ids=short,
)
def test_an_untrained_export_is_the_input(train, todays, tmp_path, name, layout):
    """The weights go through a checkpoint first, and 16 bits must round nothing on the way."""
    folder, settings = tmp_path / "given", [*layout, "learner.dtype=bfloat16"]
    given = as_published(todays(name), folder)
    save_model_files(open_source(ModelSettings(path=str(folder))), tmp_path / "model_files")
    train(folder, settings, [], save=tmp_path / "saved")
    train(folder, settings, [], load=tmp_path / "saved", export=tmp_path / "model")
    files = [load_file(file) for file in tmp_path.glob("model/*.safetensors")]
    exported = {name: tensor for file in files for name, tensor in file.items()}
    assert sum(map(len, files)) == len(given)
    for name, tensor in given.items():
        assert (exported[name].dtype, exported[name].equal(tensor)) == (tensor.dtype, True), name


@pytest.mark.parametrize("name", ["qwen3_5", "glm4_moe"])
def test_replicas_get_float32_tensors_as_they_are(train, todays, tmp_path, name):
    given = as_published(todays(name), tmp_path)
    found = train.each(
        on_ranks.publishes, tmp_path, [TP2, "learner.dtype=bfloat16", "weights.dtype=bfloat16"]
    )
    offered = {name: torch.from_numpy(x) for pairs, _ in found for name, x in pairs}
    assert reference.largest_difference(offered, given) == 0


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5", [TP2]),
        ("deepseek_v3", [TP2, EP2]),
        extended("qwen3_5_moe", [TP2, EP2]),
        extended("moonlight", [PP2]),
        extended("glm4_moe", [PP2, *RECOMPUTE]),
    ],
    ids=short,
)
def test_lora_trains_and_exports_as_peft_does(train, todays, tmp_path, name, layout):
    folder, lora = todays(name), "lora={rank: 4, alpha: 64}"
    steps = [make_step(1)[:1], make_step(2)[:1]]
    save_model_files(open_source(ModelSettings(path=str(folder))), tmp_path / "model_files")
    train(folder, [lora, *layout], [], export=tmp_path / "start")
    results = train(folder, [lora, *layout], steps, export=tmp_path / "end")

    def adapted(export):
        adapter = tmp_path / export / "adapter"
        return PeftModel.from_pretrained(load(folder), adapter, is_trainable=True).eval()

    def merged(model):
        return reference.weights_of(copy.deepcopy(model).merge_and_unload())

    model = adapted("start")
    assert len(list(follow_with_peft(model, steps, results))) == len(steps)
    expected = merged(model)
    assert reference.largest_difference(merged(adapted("end")), expected) < 5e-5
    assert (
        reference.largest_difference(reference.weights_of(load(tmp_path / "end")), expected) < 5e-5
    )
    assert reference.largest_difference(reference.weights_of(load(folder)), expected) > 5e-3
