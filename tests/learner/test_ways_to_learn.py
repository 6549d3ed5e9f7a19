"""The critic, distillation and preferences give transformers' gradient in every layout."""

import functools

import pytest

from tests.learner.common import (
    CP2,
    DISTRIBUTED_OPTIMIZER,
    DP2,
    MODELS,
    PP2,
    SEQUENCE_PARALLEL,
    TP2,
)
from tests.learner.ways_to_learn import WAYS, assert_as_plain, plain_results, settings_of, steps_for
from tests.support import reference
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow
on_one_megatron = pytest.mark.parametrize("train", ["installed"], indirect=True, scope="package")
ALONE, TOGETHER = "learner.micro_batch_tokens=1", "learner.micro_batch_tokens=4096"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("other"), **MODELS["qwen3"], seed=1)


@pytest.fixture(scope="module")
def case(train, models, other):
    """This function gives a way's settings, its steps, and what transformers makes of them."""

    @functools.cache
    def work_out(way):
        settings = settings_of(way, other)
        config = train.config_of(models["qwen3"], settings)
        return settings, (steps := steps_for(config)), plain_results(config, steps)

    return work_out


@on_one_megatron
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layout", [[TP2, TOGETHER], [PP2], [DP2, ALONE]], ids=str)
def test_each_objective_matches_transformers(train, models, case, way, layout):
    settings, steps, expected = case(way)
    assert_as_plain(train(models["qwen3"], settings + layout, steps), expected)


@on_one_megatron
@pytest.mark.extended
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "packing", [[ALONE], [], [TOGETHER, "learner.share_prefixes=false"]], ids=str
)
@pytest.mark.parametrize("layout", [TP2, PP2, DP2, CP2])
def test_each_objective_matches_under_any_packing(train, models, case, way, packing, layout):
    settings, steps, expected = case(way)
    assert_as_plain(train(models["qwen3"], [*settings, layout, *packing], steps), expected)


@on_one_megatron
@pytest.mark.parametrize("way", WAYS)
def test_a_resume_gives_the_weights_of_an_unbroken_run(train, models, case, tmp_path, way):
    settings, steps, _ = case(way)
    unbroken = train(models["qwen3"], settings, steps)[-1]
    train(models["qwen3"], settings, steps[:2], save=tmp_path)
    (resumed,) = train(models["qwen3"], settings, steps[2:], load=tmp_path)
    assert reference.largest_difference(resumed["weights"], unbroken["weights"]) == 0
    assert resumed["result"][1]["grad_norm"] > 0
    if way.startswith("gae"):
        assert reference.largest_difference(resumed["critic"], unbroken["critic"]) == 0


@pytest.mark.parametrize(
    "layouts",
    [
        ([TP2, SEQUENCE_PARALLEL], [PP2], [DP2, DISTRIBUTED_OPTIMIZER]),
        ([DP2, DISTRIBUTED_OPTIMIZER], [TP2, SEQUENCE_PARALLEL], [CP2]),
        (["learner.layers=transformers"],) * 2 + (["learner.layers=transformers", DP2],),
    ],
    ids=["TP-PP-DP", "DP-TP-CP", "transformers"],
)
def test_a_critic_resumes_in_another_layout_and_during_its_warm_up(
    train, models, case, tmp_path, layouts
):
    (settings, steps, expected), results = case("gae"), []
    for number, layout in enumerate(layouts):
        folders = {"load": number and tmp_path / str(number), "save": tmp_path / str(number + 1)}
        results += train(models["qwen3"], settings + layout, [steps[number]], **folders)
    # Under the distributed optimizer, no rank holds the whole gradient.
    assert_as_plain(results, expected, compare_gradients=False)
    assert [step["result"][1]["lr"] for step in results] == [0, 1e-3, 1e-3]


@on_one_megatron
def test_a_critic_may_join_a_checkpoint_that_has_none(train, models, case, tmp_path):
    (before,) = train(models["qwen3"], case("remax")[0], case("remax")[1][:1], save=tmp_path)
    settings, steps, expected = case("gae")
    (after,) = train(models["qwen3"], settings, steps[:1], load=tmp_path)
    assert reference.largest_difference(after["weights"], before["weights"]) == 0
    assert reference.largest_difference(after["critic"], expected[0][3]) < 5e-5


@on_one_megatron
def test_under_lora_the_reference_is_all_of_the_other_model(train, models, case):
    settings, steps, expected = case("dpo")
    (ours,) = train(models["qwen3"], [*settings, "lora.rank=2", PP2], steps[:1])
    assert ours["result"][1]["loss"] == pytest.approx(expected[0][0]["loss"], rel=1e-4)


@on_one_megatron
@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("moe", []),
        ("mistral", ["lora.rank=2"]),
        ("qwen3", ["algo.correction=m2po", "algo.proximal=interpolated", "algo.m2_limit=0.1"]),
    ],
    ids=["experts", "lora", "m2po"],
)
def test_the_layout_does_not_matter_to_other_critics(train, models, case, model, more):
    settings, steps, _ = case("gae")
    expected = train(models[model], settings + more, steps)[-1]
    ours = train(models[model], [*settings, *more, TP2], steps)[-1]
    assert expected["result"][1]["critic/value"] != 0
    for part in ("weights", "critic"):
        assert reference.largest_difference(ours[part], expected[part]) < 1e-4


@on_one_megatron
def test_an_overflow_in_float16_repeats_the_critics_pass_too(train, models, case):
    settings, steps, expected = case("gae-streamed")
    (ours,) = train(
        models["qwen3"], [*settings, "learner.dtype=float16"], steps[:1], poisoned_step=0
    )
    skipped, metrics = ours["result"]
    assert not skipped
    for name in ("critic/loss", "critic/grad_norm", "grad_norm"):
        assert metrics[name] == pytest.approx(expected[0][0][name], rel=0.02)
