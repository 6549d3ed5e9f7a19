"""These tests compare the Megatron learner with plain transformers and AdamW."""

import math

import pytest
import torch
from safetensors.torch import load_file

from asyncrl import load_config
from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import fetch_weights, open_source, save_model_files
from tests.learner.common import (
    CP2,
    DISTRIBUTED_OPTIMIZER,
    DP2,
    EP2,
    PP2,
    RECOMPUTE,
    SEQUENCE_PARALLEL,
    TEMPERATURE,
    TP2,
    as_samples,
    assert_matches_reference,
    make_step,
)
from tests.support import reference
from tests.support.tiny import make_model

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "moe"]
slow = pytest.mark.slow


def short(value):
    """Name a test's case by the last words of its settings."""
    if isinstance(value, list):
        return "+".join(each.rpartition(".")[2] for each in value) or "one"
    return str(value)


def check(train, folder, overrides):
    """Train for two steps, and compare each with transformers."""
    steps = [make_step(1), make_step(2)]
    results = train(folder, overrides, steps)
    assert_matches_reference(folder, steps, results, DISTRIBUTED_OPTIMIZER not in overrides)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "layout",
    [
        [],
        [TP2],
        [TP2, SEQUENCE_PARALLEL],
        [PP2],
        [DP2],
        [DP2, DISTRIBUTED_OPTIMIZER],
        [CP2],
        pytest.param([TP2, PP2], marks=slow),
    ],
    ids=short,
)
def test_matches_transformers(train, models, layout, family):
    check(train, models[family], layout)


@pytest.mark.parametrize(
    "layout", [[], [TP2], [PP2], [DP2], [CP2], pytest.param([TP2, PP2], marks=slow)], ids=short
)
def test_matches_without_sharing(train, models, layout):
    check(train, models["llama"], [*layout, "learner.share_prefixes=false"])


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("moe", [DP2, EP2]),
        ("raw-moe", [TP2, EP2, *RECOMPUTE]),
        ("moe", [CP2, EP2, DISTRIBUTED_OPTIMIZER]),
        pytest.param("raw-moe", [PP2, DP2, EP2], marks=slow),
        pytest.param("moe", [TP2, DP2, EP2, DISTRIBUTED_OPTIMIZER], marks=slow),
        pytest.param("qwen3", [TP2, CP2, SEQUENCE_PARALLEL], marks=slow),
        pytest.param("llama", [PP2, CP2, *RECOMPUTE], marks=slow),
    ],
    ids=short,
)
def test_experts_and_combined_layouts(train, models, family, layout):
    check(train, models[family], layout)


@slow
def test_six_layers_on_four_stages(train, tmp_path):
    folder = make_model(tmp_path, num_hidden_layers=6, tie_word_embeddings=True)
    check(train, folder, ["learner.pipeline_parallel=4"])


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", [PP2]), ("qwen2", [CP2]), ("qwen3", [DP2]), ("mistral", [TP2]), ("moe", [TP2, EP2])],
    ids=short,
)
def test_an_untrained_export_is_the_input(train, models, tmp_path, family, layout):
    save_model_files(open_source(ModelSettings(path=str(models[family]))), tmp_path / "model_files")
    train(models[family], layout, [], export=tmp_path / "model")
    files = [load_file(file) for file in tmp_path.glob("model/*.safetensors")]
    exported = {name: tensor for file in files for name, tensor in file.items()}
    given = load_file(models[family] / "model.safetensors")
    assert sum(map(len, files)) == len(given)
    assert all(exported[name].numpy().tobytes() == given[name].numpy().tobytes() for name in given)


@pytest.mark.parametrize(
    "overrides",
    [
        [PP2, *RECOMPUTE],
        [PP2, "learner.megatron_args={adam_eps: 1e-5, deallocate_pipeline_outputs: true}"],
        [PP2, "learner.megatron_args.batch_p2p_comm=false"],
        ["learner.megatron_args.recompute_granularity=selective"],
        ["learner.megatron_args.bias_activation_fusion=true"],
        [DP2, "learner.micro_batch_tokens=4096"],
        ["learner.micro_batch_tokens=1"],
    ],
    ids=lambda overrides: overrides[-1].rpartition(".")[2],
)
@slow
def test_options_leave_the_gradient_alone(train, models, overrides):
    check(train, models["qwen3"], overrides)


def test_sharing_computes_fewer_tokens(train, models):
    packed = {}
    for share in ("true", "false"):
        overrides = [f"learner.share_prefixes={share}", "learner.micro_batch_tokens=4096"]
        (result,) = train(models["llama"], overrides, [make_step(1)])
        packed[share] = result["result"][1]["tokens/packed"]
    samples = [sample for sample in as_samples(make_step(1)).values() if sample["advantage"]]
    assert packed["false"] == sum(len(s["prompt_tokens"]) + len(s["tokens"]) - 1 for s in samples)
    assert packed["true"] < 0.6 * packed["false"]


def test_a_step_without_signal_needs_no_pass(train, models):
    (result,) = train(models["llama"], [PP2, "learner.weight_decay=0"], [make_step(1)[1:2]])
    _, metrics = result["result"]
    assert (metrics["grad_norm"], metrics["tokens/packed"]) == (0, 0)
    assert metrics["mismatch/abs_logprob_gap"] is None
    untrained = reference.weights_of(reference.load(models["llama"]))
    assert reference.largest_difference(result["weights"], untrained) == 0


@pytest.mark.parametrize("layout", [[TP2], [PP2], [DP2], [DP2, DISTRIBUTED_OPTIMIZER]], ids=str)
def test_all_ranks_skip_a_gradient_that_is_not_finite_on_one(train, models, layout):
    steps = [make_step(1), make_step(3), make_step(2)]
    first, poisoned, last = train(models["qwen2"], layout, steps, poisoned_step=1)
    assert poisoned["result"][0]
    assert poisoned["result"][1]["grad_norm"] is None
    assert reference.largest_difference(first["weights"], poisoned["weights"]) == 0
    # The optimizer's state is untouched too: the run goes on as if that step had never been.
    assert_matches_reference(models["qwen2"], steps[::2], [first, last], compare_gradients=False)


@pytest.mark.parametrize(
    ("family", "before", "after", "steps_before"),
    [
        ("qwen3", [TP2], [PP2], 1),
        ("qwen3", [PP2], [], 2),
        ("qwen3", [], [DP2], 0),
        ("qwen3", [DP2, DISTRIBUTED_OPTIMIZER], [TP2, DISTRIBUTED_OPTIMIZER], 1),
        ("mistral", [TP2], [PP2], 1),
        ("mistral", [CP2, DISTRIBUTED_OPTIMIZER], [TP2, DISTRIBUTED_OPTIMIZER], 1),
        ("moe", [DP2, EP2], [PP2], 1),
        ("moe", [DP2, DISTRIBUTED_OPTIMIZER], [TP2, EP2, DISTRIBUTED_OPTIMIZER], 1),
    ],
    ids=short,
)
@slow
def test_resumes_in_another_layout(train, models, tmp_path, family, before, after, steps_before):
    steps = [make_step(seed) for seed in range(1, 4)]
    results = train(models[family], before, steps[:steps_before], save=tmp_path)
    results += train(models[family], after, steps[steps_before:], load=tmp_path)
    assert_matches_reference(models[family], steps, results, compare_gradients=False)


@pytest.mark.parametrize(
    ("dtype", "family", "layout"),
    [("bfloat16", "qwen3", [PP2]), ("float16", "qwen3", [PP2]), ("bfloat16", "moe", [DP2, EP2])],
    ids=short,
)
@slow
def test_16_bits_resume_exactly_and_stay_near_32(train, models, tmp_path, dtype, family, layout):
    steps, settings = [make_step(1), make_step(2)], [*layout, f"learner.dtype={dtype}"]
    unbroken = train(models[family], settings, steps)
    train(models[family], settings, steps[:1], save=tmp_path)
    (resumed,) = train(models[family], settings, steps[1:], load=tmp_path)
    assert reference.largest_difference(resumed["weights"], unbroken[1]["weights"]) == 0
    exact = train(models[family], layout, steps)
    norms = [run[1]["result"][1]["grad_norm"] for run in (unbroken, exact)]
    assert math.isclose(*norms, rel_tol=0.1 if family == "moe" else 0.05)


def test_a_float16_step_that_overflows_is_computed_again(train, models):
    rounds = make_step(1)
    for response in rounds[0][0].trajectories:
        response.advantage *= 1000
    (half,) = train(models["qwen3"], [PP2, "learner.dtype=float16"], [rounds])
    (full,) = train(models["qwen3"], [PP2], [rounds])
    skipped, metrics = half["result"]
    assert (skipped, metrics["loss/scale"] < 64) == (False, True)
    for name in ("grad_norm", "tokens/trained"):
        assert metrics[name] == pytest.approx(full["result"][1][name], rel=0.02)


def test_a_resume_takes_the_new_learning_rate(train, models, tmp_path):
    (saved,) = train(models["llama"], [], [make_step(1)], save=tmp_path)
    (resumed,) = train(models["llama"], ["learner.lr=0"], [make_step(2)], load=tmp_path)
    assert reference.largest_difference(saved["weights"], resumed["weights"]) == 0


@slow
def test_logprobs_of_the_real_smollm2(train, smollm2):
    settings = load_config(None, [f"model.path={smollm2}"]).model
    source = open_source(settings)
    fetch_weights(settings, source)
    rounds = make_step(1, vocabulary=5000)[:1]
    (ours,) = train(source.folder, [PP2], [rounds], chunk_rows=1024)
    model = reference.load(source.folder)
    with torch.no_grad():
        expected = {
            key: reference.logprobs_of(model, s["prompt_tokens"], s["tokens"], TEMPERATURE)
            for key, s in as_samples(rounds).items()
        }
    assert reference.largest_difference(ours["logprobs"], expected) < 3e-4
