"""These tests run the learner on the emulated GPU, with torch's layers and Transformer Engine's."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch

from asyncrl import load_config
from asyncrl.config import dump_config
from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import open_source, save_model_files
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from tests import emulated_gpu
from tests.conftest import command, from_test_script
from tests.learner import general, on_ranks
from tests.learner.common import (
    CP2,
    DISTRIBUTED_OPTIMIZER,
    DP2,
    EP2,
    MODELS,
    PP2,
    SEQUENCE_PARALLEL,
    TEMPERATURE,
    TP2,
    as_samples,
    assert_matches_reference,
    make_step,
)
from tests.learner.pools import Learners
from tests.learner.test_checkpoint import STORED, STORED_SHAPE, whole_tensors
from tests.learner.test_new_family import run as run_new_family
from tests.learner.test_routing import follow, give_routes
from tests.learner.todays import assert_matches, load, told_random_routes
from tests.learner.ways_to_learn import WAYS, assert_as_plain, plain_results, settings_of, steps_for
from tests.support import reference
from tests.support.tiny import make_model

# ./test runs these at a low priority, so eight ranks may wait long for two busy cores.
pytestmark = [pytest.mark.emulated_gpu, pytest.mark.slow, pytest.mark.timeout(1200)]

CONFIGS = Path(__file__).parents[2] / "configs"
RECIPES = {
    "qwen2.5-1.5b-8gpu": "qwen2",
    "qwen2.5-math-7b-64gpu": "qwen2",
    "qwen3-30b-a3b-128gpu": "moe",
}
LAYERS = 2
ONE_PASS = "learner.micro_batch_tokens=4096"
OFFLOAD = [DISTRIBUTED_OPTIMIZER, "learner.megatron_args.optimizer_cpu_offload=true"]


@pytest.fixture(
    scope="module",
    params=[
        ("torch", "installed"),
        ("transformer_engine", "0.19"),
        pytest.param(("torch", "0.19"), marks=pytest.mark.extended),
        pytest.param(("transformer_engine", "installed"), marks=pytest.mark.extended),
    ],
    ids="-".join,
)
def gpu(request, tmp_path_factory):
    """These learners run on the emulated GPU, with one kind of layers and one Megatron."""
    kernels, version = request.param
    megatron = from_test_script("ASYNCRL_TEST_MEGATRON") if version == "0.19" else None
    environment = emulated_gpu.environment(8, kernels == "transformer_engine", megatron)
    settings = ["run.device=cuda", f"learner.kernels={kernels}"]
    with closing(Learners(tmp_path_factory, megatron, environment, settings)) as learners:
        learners.has_engine = kernels == "transformer_engine"
        yield learners


@pytest.mark.parametrize("family", ["qwen2", "moe"])
def test_waits_and_attention_calls_do_not_grow_with_the_sequences(gpu, models, family):
    ((few, many),) = gpu.each(on_ranks.count_in_a_micro_batch, models[family], [ONE_PASS], [4, 64])
    print("waits:", sum(few[0].values()), few[0])
    assert few == many
    assert few[1] == {"flash": LAYERS}


def test_the_counts_do_grow_on_the_plain_path(gpu, models):
    settings = [ONE_PASS, "run.disable_fast_paths=[attention]"]
    ((few, many),) = gpu.each(on_ranks.count_in_a_micro_batch, models["qwen2"], settings, [4, 64])
    assert (few[1], many[1]) == ({"plain": 4 * LAYERS}, {"plain": 64 * LAYERS})
    assert few[0], "the copies of a micro-batch to the device are waits"


def test_the_embedded_engine_attends_once_a_layer(gpu, models):
    (counts,) = gpu.each(on_ranks.count_in_the_engine, models["qwen2"], [], [4, 64])
    print("waits:", [sum(waits.values()) for waits, _ in counts])
    assert counts[:2] == counts[2:]
    assert [calls for _, calls in counts] == [{"flash": LAYERS}] * 4


def test_a_tensor_on_the_wrong_device_fails(gpu, models):
    ((planted, reduced, indexed, converted),) = gpu.each(
        on_ranks.errors_of_planted_faults, models["qwen2"], []
    )
    assert "on the same device" in planted
    assert "a host tensor in an NCCL group" in reduced
    assert "on the same device" in indexed
    assert "Cannot convert a CUDA tensor" in converted


@pytest.mark.parametrize(
    ("family", "layout"),
    [("mistral", [TP2, SEQUENCE_PARALLEL]), ("raw-moe", [DP2, EP2]), ("llama", [CP2])],
    ids=["mistral", "raw-moe", "llama"],
)
def test_in_float32_the_fusions_give_the_gradient_of_transformers(gpu, models, family, layout):
    steps = [make_step(1), make_step(2)]
    results = gpu(models[family], [*layout, "learner.dtype=float32"], steps)
    assert_matches_reference(models[family], steps, results)


def test_layers_that_differ_train_and_resume_as_in_transformers(gpu, xyz, tmp_path):
    steps, exact = [make_step(1), make_step(2)], "learner.dtype=float32"
    results = run_new_family(gpu, xyz, [PP2, exact], steps[:1], save=tmp_path)
    results += run_new_family(gpu, xyz, [DP2, EP2, exact], steps[1:], load=tmp_path)
    assert_matches_reference(xyz, steps, results)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5_moe", [TP2, EP2]),
        ("deepseek_v3", [TP2, EP2]),
        ("glm4_moe", [PP2]),
        pytest.param("qwen3_5", [TP2], marks=pytest.mark.extended),
        pytest.param("moonlight", [DP2, EP2], marks=pytest.mark.extended),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_todays_families_match_transformers_in_float32(gpu, todays, name, layout):
    folder, steps = todays(name), [make_step(1)[:1]]
    results = gpu(folder, [*layout, "learner.dtype=float32"], steps)
    assert_matches(folder, steps, results)


@pytest.mark.parametrize(
    "name", [pytest.param("qwen3_5_text", marks=pytest.mark.extended), "deepseek_v3", "glm4_moe"]
)
def test_todays_families_take_every_fast_path_in_bfloat16(gpu, todays, name):
    ((paths, warnings, norm),) = gpu.each(on_ranks.fast_paths_if_broken, todays(name), [], "")
    assert ("attention" in paths, warnings) == (True, [])
    exact = ["learner.dtype=float32"]
    ((_, _, expected),) = gpu.each(on_ranks.fast_paths_if_broken, todays(name), exact, "")
    assert norm == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    "name", [pytest.param("qwen3_5_moe", marks=pytest.mark.extended), "deepseek_v3"]
)
def test_todays_checkpoints_of_torchs_layers_load_into_either_kind(gpu, todays, tmp_path, name):
    steps = [make_step(1)[:1]]
    gpu(todays(name), ["learner.kernels=torch", "learner.dtype=float32"], [], save=tmp_path)
    results = gpu(todays(name), ["learner.dtype=float32"], steps, load=tmp_path)
    assert_matches(todays(name), steps, results)


@pytest.mark.extended
def test_an_offloaded_optimizer_takes_float32_parameters_among_others(gpu, todays, tmp_path):
    folder, steps = todays("qwen3_5_text"), [make_step(seed)[:1] for seed in (1, 2)]
    unbroken = gpu(folder, [DP2, *OFFLOAD], steps)
    gpu(folder, [DP2, *OFFLOAD], steps[:1], save=tmp_path)
    (resumed,) = gpu(folder, [DP2, *OFFLOAD], steps[1:], load=tmp_path)
    rates = [result["weights"]["model.layers.0.linear_attn.A_log"] for result in unbroken]
    assert (rates[0] - rates[1]).abs().max() > 1e-4
    assert reference.largest_difference(resumed["weights"], unbroken[1]["weights"]) == 0


@pytest.mark.parametrize(
    ("how", "reason"),
    [("absent", "only supports Ampere"), ("misaligned", "differs from the plain")],
)
def test_a_fast_path_that_is_broken_on_one_rank_is_off_on_all(gpu, models, how, reason):
    sound = gpu.each(on_ranks.fast_paths_if_broken, models["moe"], [DP2], "")[0]
    with_engine = {"rope", "weight_gradient", "moe_permutation"} if gpu.has_engine else set()
    assert sound[:2] == ({"attention", "head", "swiglu"} | with_engine, [])
    for paths, (warning,), norm in gpu.each(
        on_ranks.fast_paths_if_broken, models["moe"], [DP2], how
    ):
        assert paths == sound[0] - {"attention"}
        assert "the fast path attention is turned off" in warning
        assert reason in warning
        assert norm == pytest.approx(sound[2], rel=0.05)


def test_deterministic_mode_reaches_torchs_kernels(gpu, models):
    (with_it,), (without,) = (
        gpu.each(on_ranks.step_in_a_fresh_layout, models["moe"], settings)
        for settings in (["learner.megatron_args.deterministic_mode=true"], [])
    )
    assert (with_it[0], without[0]) == (True, False)
    assert with_it[1] == pytest.approx(without[1], rel=0.01)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_an_offloaded_optimizer_resumes_exactly(gpu, models, tmp_path, fraction):
    settings = [DP2, EP2, *OFFLOAD, f"learner.megatron_args.optimizer_offload_fraction={fraction}"]
    steps = [make_step(seed)[:1] for seed in (1, 2, 3)]
    unbroken = gpu(models["moe"], settings, steps)
    gpu(models["moe"], settings, steps[:1], save=tmp_path)
    resumed = gpu(models["moe"], settings, steps[1:], load=tmp_path)
    assert reference.largest_difference(unbroken[0]["weights"], unbroken[2]["weights"]) > 1e-3
    assert reference.largest_difference(resumed[1]["weights"], unbroken[2]["weights"]) == 0


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_torchs_layers_loads_into_either_kind(gpu, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=8, **STORED_SHAPE)
    stored, again = STORED / "megatron-0.16-plain", tmp_path / "again"
    gpu(model, [], [], load=stored, save=again)
    assert reference.largest_difference(whole_tensors(again), whole_tensors(stored)) == 0


def shrunk(recipe):
    """Return the recipe's kinds of parallelism, each of size two, and its Megatron options."""
    learner = load_config(CONFIGS / f"{recipe}.yaml").learner
    sizes = [f"learner.{key}={min(size, 2)}" for key, size in learner if key.endswith("parallel")]
    options = [
        f"learner.megatron_args.{k}={json.dumps(x)}" for k, x in learner.megatron_args.items()
    ]
    return [*sizes, *options, f"learner.replay_routing={learner.replay_routing}"]


@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        *RECIPES.items(),
        pytest.param("qwen3.5-35b-a3b-64gpu", "qwen3_5_moe", marks=pytest.mark.extended),
    ],
)
def test_a_recipe_trains_publishes_saves_resumes_and_exports(
    gpu, models, todays, tmp_path, recipe, family
):
    folder = models.get(family) or todays(family)
    settings, steps = shrunk(recipe), [make_step(1), make_step(2)[:1]]
    plain, slack = load(folder), 1
    if family == "moe":
        plain = follow(plain, give_routes(steps[0], known_tokens=99))
    elif family == "qwen3_5_moe":
        plain, slack = told_random_routes(folder, steps[0], known_tokens=99), 3
    run = RunFolder(tmp_path)
    run.mark({})
    run.config.write_text(dump_config(gpu.config_of(folder, settings)))
    save_model_files(open_source(ModelSettings(path=str(folder))), run.model_files)
    saved = checkpoints.path_of(run, 1) / checkpoints.LEARNER

    (first,) = gpu(folder, settings, steps[:1], save=saved, export=tmp_path / "published")
    samples = as_samples(steps[0])
    logprobs, _, norm = reference.train_step(
        plain, reference.adamw(plain), list(samples.values()), TEMPERATURE
    )
    expected = dict(zip(samples, logprobs, strict=True))
    gaps = torch.cat([values - expected[key] for key, values in first["logprobs"].items()])
    assert 0 < gaps.abs().mean() < 0.03 * slack
    assert first["result"][1]["grad_norm"] == pytest.approx(norm, rel=0.02 * slack)

    (resumed,) = gpu(folder, settings, steps[1:], load=saved)
    unbroken = gpu(folder, settings, steps)
    assert reference.largest_difference(resumed["weights"], first["weights"]) > 5e-4
    assert reference.largest_difference(resumed["weights"], unbroken[1]["weights"]) == 0

    exporting = command("export", tmp_path, tmp_path / "exported")  # with no GPU, and no engine
    assert (exporting.returncode, exporting.stderr) == (0, ""), "not even a warning"
    for name in ("published", "exported"):
        weights = reference.weights_of(load(tmp_path / name))
        assert reference.largest_difference(weights, first["weights"]) == 0


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "gemma2", "qwen3_vl"])
def test_the_general_route_matches_transformers(gpu, tmp_path_factory, tmp_path, name):
    folder, steps = general.maker_of_models(tmp_path_factory)(name), [make_step(1)[:1]]
    model, images = general.load(folder), None
    if name == "qwen3_vl":
        groups, model = general.with_images(folder, images := tmp_path)
        steps = [[groups]]
    settings = [general.GENERAL, "learner.kernels=torch", DP2, DISTRIBUTED_OPTIMIZER]
    results = gpu(folder, [*settings, "learner.dtype=float32"], steps, images=images)
    general.assert_trains_alike(model, steps, results)
    (rounded,) = gpu(folder, settings, steps, images=images)
    norms = [result["result"][1]["grad_norm"] for result in (results[0], rounded)]
    assert norms[1] == pytest.approx(norms[0], rel=0.2)


@pytest.mark.parametrize("name", ["gemma3", "deepseek_v3", "qwen3_5"])
def test_the_check_at_the_start_passes_in_bfloat16(gpu, tmp_path_factory, tmp_path, name):
    folder = general.maker_of_models(tmp_path_factory)(name)
    settings = ["learner.kernels=torch"] if name == "gemma3" else [TP2]
    general.write_parity_case(folder, gpu.config_of(folder, settings), tmp_path / "case")
    fast_paths = ["attention", "head"]
    found = gpu.each(general.check_at_start, folder, settings, tmp_path / "case", fast_paths)
    assert 0 < max(found) < 0.1


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_learn_matches_transformers(gpu, models, tmp_path, way):
    """The last step follows a resume."""
    other = make_model(tmp_path / "other", **MODELS["qwen3"], seed=1)
    layout = [TP2, PP2, DP2][list(WAYS).index(way) % 3]
    settings = [*settings_of(way, other), layout, ONE_PASS, "learner.dtype=float32"]
    config = gpu.config_of(models["qwen3"], settings)
    steps = steps_for(config)
    results = gpu(models["qwen3"], settings, steps[:2], save=tmp_path / "saved")
    results += gpu(models["qwen3"], settings, steps[2:], load=tmp_path / "saved")
    assert_as_plain(results, plain_results(config, steps))


def test_a_critic_trains_and_resumes_in_bfloat16_with_an_offloaded_optimizer(gpu, models, tmp_path):
    settings = [*settings_of("gae", None), DP2, ONE_PASS, *OFFLOAD]
    config = gpu.config_of(models["qwen3"], settings)
    steps = steps_for(config)
    unbroken = gpu(models["qwen3"], settings, steps)
    for ours, (metrics, *_) in zip(unbroken, plain_results(config, steps), strict=True):
        assert {x: ours["result"][1][x] for x in metrics} == pytest.approx(metrics, rel=0.1)
    gpu(models["qwen3"], settings, steps[:2], save=tmp_path)
    (resumed,) = gpu(models["qwen3"], settings, steps[2:], load=tmp_path)
    for part in ("weights", "critic"):
        assert reference.largest_difference(resumed[part], unbroken[-1][part]) == 0
