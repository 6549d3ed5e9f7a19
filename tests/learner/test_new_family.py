"""A family that is added in one file goes through the real learner, preflight and engine."""

import json
import math
from dataclasses import replace

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from asyncrl import ConfigError, load_config
from asyncrl.commands.doctor.miniature import make_miniature
from asyncrl.config.schema import ModelSettings
from asyncrl.launch.preflight import preflight
from asyncrl.launch.preflight.memory import estimate_memory
from asyncrl.launch.preflight.resolve import resolve_device
from asyncrl.models.architecture import (
    Architecture,
    check_tensor_parallel,
    layers_of,
    tensor_shapes,
)
from asyncrl.models.families import all_families
from asyncrl.models.flops import flops_of
from asyncrl.models.source import open_architecture, open_source, save_model_files
from asyncrl.rollout.engines.embedded import EmbeddedEngine
from asyncrl.weights.names import check_names
from tests.learner import on_ranks
from tests.learner.common import (
    DISTRIBUTED_OPTIMIZER,
    DP2,
    EP2,
    PP2,
    RECOMPUTE,
    TP2,
    assert_matches_reference,
    make_step,
)
from tests.made_up import family_path
from tests.support import reference
from tests.test_engines import PROMPT, assert_sampled_by_their_versions, prepare, sample

BIASES = [f"model.layers.{layer}.mlp.gate.choice_bias" for layer in (2, 3)]


def run(train, folder, layout, steps, **options):
    """Train on ranks that know the family. Check the biases, and take them out of the results."""
    train.each(family_path.add_family, folder, layout)
    results = train(folder, layout, steps, **options)
    given = load_file(folder / "model.safetensors")
    for result in results:
        for name in BIASES:
            assert torch.equal(result["weights"].pop(name), given[name])
            result["gradients"].pop(name, None)
    return results


def architecture_in(folder):
    return open_architecture(ModelSettings(path=str(folder)))


@pytest.mark.parametrize(
    "layout",
    [
        [],
        [PP2],  # The first stage has no experts, and the second has no dense layer.
        [TP2, EP2, *RECOMPUTE],
        pytest.param(["learner.pipeline_parallel=3"], marks=pytest.mark.extended),
    ],
    ids=["one", "stages", "split", "uneven"],
)
def test_it_matches_transformers(train, xyz, layout):
    steps = [make_step(1), make_step(2)]
    assert_matches_reference(xyz, steps, run(train, xyz, layout, steps))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([PP2], [TP2]),
        pytest.param(
            [PP2, DP2, EP2, DISTRIBUTED_OPTIMIZER],
            [DP2, DISTRIBUTED_OPTIMIZER],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["plain", "distributed"],
)
def test_it_resumes_in_another_layout(train, xyz, tmp_path, before, after):
    """The resumed ranks read no model file, so their biases can only come from the checkpoint."""
    steps = [make_step(1), make_step(2)]
    results = run(train, xyz, before, steps[:1], save=tmp_path)
    results += run(train, xyz, after, steps[1:], load=tmp_path)
    assert_matches_reference(xyz, steps, results, compare_gradients=False)


def test_a_replica_samples_from_what_the_learner_publishes(train, xyz, task, tmp_path):
    settings = prepare(task, tmp_path / "model_files", f"model.path={xyz}")
    published = tmp_path / "published"
    (trained,) = run(train, xyz, [PP2], [make_step(1)], export=published)
    tensors = [pair for file in published.glob("*.safetensors") for pair in load_file(file).items()]
    check_names(1, [(name, list(x.shape)) for name, x in tensors], architecture_in(xyz))
    given = load_file(xyz / "model.safetensors")
    expected = trained["weights"] | {name: given[name] for name in BIASES}
    assert reference.largest_difference(tensors, expected) == 0

    engine, jobs = EmbeddedEngine(*settings, seed=0), [(PROMPT, 20, 1.0)] * 2
    engine.load(published, 0)
    versions = [(published, reference.load(published))]
    assert_sampled_by_their_versions(jobs, sample(engine, jobs), versions)


@pytest.mark.slow
def test_a_stage_without_experts_has_one_publisher_for_broadcasts(train, xyz):
    layout = [PP2, DP2, EP2, "rollout.engine=sglang", "weights.transport=collective"]
    train.each(family_path.add_family, xyz, layout)
    found = train.each(on_ranks.publishes, xyz, layout)
    assert [bool(offered) for offered, _ in found] == [True, False, True, True]


def test_lora_adapts_each_layers_own_projections(train, xyz, tmp_path):
    save_model_files(open_source(ModelSettings(path=str(xyz))), tmp_path / "model_files")
    run(train, xyz, [PP2, "lora.rank=2"], [make_step(1)], export=tmp_path / "model")
    adapter = load_file(tmp_path / "model" / "adapter" / "adapter_model.safetensors")
    of_mlps = {name: len(x) for name, x in adapter.items() if "up_proj.lora_B" in name}
    assert [of_mlps[name] for name in sorted(of_mlps)] == [48, 26]
    assert sum("q_proj.lora_B" in name for name in adapter) == 4


def test_shapes_and_flops_follow_each_layer(xyz):
    model, stored = architecture_in(xyz), load_file(xyz / "model.safetensors")
    assert tensor_shapes(model) == {name: tuple(x.shape) for name, x in stored.items()}
    attention, router = 32 * (32 + 16 + 16 + 32), 4 * 32
    mlps = 3 * 32 * (48 + 26 + 2 * 2 * 16)  # Two layers send a token to two experts each.
    assert flops_of(model).layers == 2 * (4 * attention + 2 * router + mlps)
    assert msgspec.json.decode(msgspec.json.encode(model), type=Architecture) == model


def test_memory_is_that_of_the_fullest_stage(xyz):
    config = load_config(None, [PP2])
    resolve_device(config, has_gpus=False)
    model = architecture_in(xyz)
    on_second_stage = ("model.layers.2", "model.layers.3", "model.norm", "lm_head")
    shapes = tensor_shapes(model).items()
    held = sum(math.prod(shape) for name, shape in shapes if name.startswith(on_second_stage))
    trained = held - len(BIASES) * model.experts
    assert estimate_memory(config, model, 10).learner_state == 4 * held + 12 * trained


def test_a_layout_must_fit_every_layer(xyz):
    model = msgspec.structs.replace(architecture_in(xyz), kv_heads=4)
    with pytest.raises(ConfigError, match=r"26 MLP units. This model can take: 1, 2\."):
        check_tensor_parallel(model, "learner.tensor_parallel", 4)


def test_routing_replay_leaves_dense_layers_alone(train, xyz):
    train.each(family_path.add_family, xyz, [])
    (hooked,) = train.each(on_ranks.layers_that_replay, xyz, ["learner.replay_routing=true"])
    assert hooked == [False, False, True, True]


def test_the_doctors_miniature_has_every_kind_of_layer(xyz, task, tmp_path):
    checked = preflight(load_config(None, [*task, f"model.path={xyz}"]), "check")
    small = preflight(make_miniature(checked.config, checked.source, tmp_path), "check")
    assert layers_of(small.model.architecture) == layers_of(checked.model.architecture)[:3]


def test_a_family_without_an_embedded_engine_needs_sglang(xyz, cli, task, monkeypatch):
    families = all_families()
    monkeypatch.setitem(families, "xyz", replace(families["xyz"], has_embedded_engine=False))
    code, _, error = cli("check", *task, f"model.path={xyz}")
    assert (code, "cannot run a xyz model. Set rollout.engine=sglang." in error) == (2, True)


@pytest.mark.parametrize("shares", [True, False])
def test_a_family_decides_whether_prefixes_are_shared(xyz, cli, task, monkeypatch, shares):
    families = all_families()
    monkeypatch.setitem(families, "xyz", replace(families["xyz"], shares_prefixes=shares))
    report = json.loads(cli("check", *task, f"model.path={xyz}", "--json")[1])
    assert report["config"]["learner"]["share_prefixes"] is shares


def test_the_learner_refuses_what_a_family_rules_out(train, models):
    ((sharing, unnamed),) = train.each(on_ranks.errors_of_other_families, models["qwen3"], [])
    assert "cannot share prefixes. Set learner.share_prefixes=false." in sharing
    assert "has no rule for the learner's decoder.layers.0." in unnamed
