"""The Megatron learner against plain transformers + AdamW."""

import math
import random

import pytest
import torch

from asyncrl import load_config
from asyncrl.algo.advantages import grpo
from asyncrl.models.source import fetch_weights, open_source
from asyncrl.preflight.resolve import resolve_device
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from benchmarks.tiny import make_model
from tests import reference
from tests.conftest import from_test_script
from tests.ranks import Ranks

TEMPERATURE = 0.7
# A larger epsilon than Adam's default, which would blow rounding noise up to the size of lr
# wherever the true gradient is zero.
ADAM = {"lr": 1e-3, "betas": (0.8, 0.95), "weight_decay": 0.1, "eps": 1e-5}
SETTINGS = [
    "run.device=cpu",
    f"rollout.temperature={TEMPERATURE}",
    "learner.lr=1e-3",
    "learner.betas=[0.8,0.95]",
    "learner.weight_decay=0.1",
    "learner.max_grad_norm=0.5",
    "learner.megatron_args.adam_eps=1e-5",
    "learner.micro_batch_tokens=40",
]
TP2, PP2, DP2 = (f"learner.{kind}_parallel=2" for kind in ("tensor", "pipeline", "data"))
SEQUENCE_PARALLEL = "learner.megatron_args.sequence_parallel=true"
DISTRIBUTED_OPTIMIZER = "learner.megatron_args.use_distributed_optimizer=true"
RECOMPUTE = [
    "learner.megatron_args.recompute_granularity=full",
    "learner.megatron_args.recompute_method=uniform",
    "learner.megatron_args.recompute_num_layers=1",
]


@pytest.fixture(scope="module", params=["installed", pytest.param("0.19", marks=pytest.mark.slow)])
def train(request, tmp_path_factory):
    path = from_test_script("ASYNCRL_TEST_MEGATRON") if request.param == "0.19" else None
    pools = {}

    def train(folder, overrides, steps, **options):
        config = load_config(None, [*SETTINGS, f"model.path={folder}", *overrides])
        resolve_device(config, has_gpus=False)
        count = config.learner.ranks
        if count not in pools:
            pools[count] = Ranks(count, tmp_path_factory.mktemp("ranks") / "store", path)
        try:
            model = open_source(config.model).architecture
            return pools[count].train(config, model, steps, **options)
        except BaseException:
            pools.pop(count).close()
            raise

    yield train
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        family: make_model(tmp_path_factory.mktemp(family), family, tie_word_embeddings=tied)
        for family, tied in [("llama", True), ("qwen2", False), ("qwen3", True)]
    }


def make_step(seed, vocabulary=64):
    """Four groups in three rounds, with every case of sharing, and one group without signal."""
    chance = random.Random(seed)

    def tokens(count):
        return [chance.randrange(vocabulary) for _ in range(count)]

    system = [3, 0, 7]  # 0 is the padding token
    groups = []
    for number in range(4):
        first = tokens(chance.randint(4, 9))
        responses = [first, first, first[:2], first[:2] + tokens(5), tokens(1), tokens(30)]
        rewards = [1.0 if number == 2 else chance.random() for _ in responses]
        trajectories = []
        for response, advantage in zip(responses, grpo(rewards), strict=True):
            trajectories.append(Trajectory(finish="length", advantage=advantage))
            trajectories[-1].extend(response, [chance.uniform(-6, -3) for _ in response], 0)
        prompt = Prompt("test", number, Ints(system + tokens(1 + 3 * number)), "{}")
        groups.append(Group(number, 0, 0, prompt, trajectories))
    return [groups[:2], groups[2:3], groups[3:]]


def as_samples(rounds):
    return {
        (group.id, index): {
            "prompt_tokens": group.prompt.tokens,
            "tokens": response.tokens,
            "logprobs": list(response.logprobs),
            "advantage": response.advantage,
        }
        for groups in rounds
        for group in groups
        for index, response in enumerate(group.trajectories)
    }


def assert_matches_reference(folder, steps, results, compare_gradients=True):
    model = reference.load(folder)
    optimizer = reference.adamw(model, **ADAM)
    for rounds, ours in zip(steps, results, strict=True):
        samples = as_samples(rounds)
        before = {name: p.detach().clone() for name, p in model.named_parameters()}
        logprobs, gradients, norm = reference.train_step(
            model, optimizer, list(samples.values()), TEMPERATURE, max_norm=0.5
        )
        pairs = zip(samples, logprobs, strict=True)
        expected = {key: values for key, values in pairs if samples[key]["advantage"]}
        skipped, metrics = ours["result"]
        assert not skipped
        assert 0 < metrics["ratio/capped"] < 1
        assert reference.largest_difference(ours["logprobs"], expected) < 2e-5
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
        assert norm > 0.5, "clipping should be active"
        if compare_gradients:
            assert reference.largest_difference(ours["gradients"], gradients) < 1e-6
        assert reference.largest_difference(before, model.named_parameters()) > 5e-4
        assert reference.largest_difference(ours["weights"], model.named_parameters()) < 3e-6


@pytest.mark.parametrize("share", ["true", "false"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "layout",
    [[], [TP2], [PP2], [DP2], pytest.param([TP2, PP2], marks=pytest.mark.slow)],
    ids=["one", "tp2", "pp2", "dp2", "tp2-pp2"],
)
def test_matches_transformers(train, models, layout, family, share):
    steps = [make_step(1), make_step(2)]
    results = train(models[family], [*layout, f"learner.share_prefixes={share}"], steps)
    assert_matches_reference(models[family], steps, results)


@pytest.mark.parametrize(
    "overrides",
    [
        [TP2, SEQUENCE_PARALLEL],
        [PP2, *RECOMPUTE],
        [PP2, "learner.megatron_args={adam_eps: 1e-5, deallocate_pipeline_outputs: true}"],
        [PP2, "learner.megatron_args.batch_p2p_comm=false"],
        ["learner.megatron_args.recompute_granularity=selective"],
        ["learner.megatron_args.bias_activation_fusion=true"],
        [DP2, DISTRIBUTED_OPTIMIZER],
        [DP2, "learner.micro_batch_tokens=4096"],
        ["learner.micro_batch_tokens=1"],
    ],
    ids=lambda overrides: overrides[-1].rpartition(".")[2],
)
def test_options_leave_the_gradient_alone(train, models, overrides):
    steps = [make_step(1), make_step(2)]
    results = train(models["qwen3"], overrides, steps)
    whole_gradient = DISTRIBUTED_OPTIMIZER not in overrides
    assert_matches_reference(models["qwen3"], steps, results, whole_gradient)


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
    untrained = reference.load(models["llama"]).named_parameters()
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
    ("before", "after", "steps_before"),
    [
        ([TP2], [PP2], 1),
        ([PP2], [], 2),
        ([], [DP2], 0),
        ([DP2, DISTRIBUTED_OPTIMIZER], [TP2, DISTRIBUTED_OPTIMIZER], 1),
    ],
    ids=["tp-to-pp", "pp-to-one", "untrained", "distributed-optimizer"],
)
def test_resumes_in_another_layout(train, models, tmp_path, before, after, steps_before):
    steps = [make_step(seed) for seed in range(1, 5)]
    results = train(models["qwen3"], before, steps[:steps_before], save=tmp_path)
    results += train(models["qwen3"], after, steps[steps_before:], load=tmp_path)
    assert_matches_reference(models["qwen3"], steps, results, compare_gradients=False)


def test_bfloat16_resumes_exactly_and_stays_near_float32(train, models, tmp_path):
    steps, settings = [make_step(1), make_step(2)], [PP2, "learner.dtype=bfloat16"]
    unbroken = train(models["qwen3"], settings, steps)
    train(models["qwen3"], settings, steps[:1], save=tmp_path)
    (resumed,) = train(models["qwen3"], settings, steps[1:], load=tmp_path)
    assert reference.largest_difference(resumed["weights"], unbroken[1]["weights"]) == 0
    exact = train(models["qwen3"], [PP2], steps)
    norms = [run[1]["result"][1]["grad_norm"] for run in (unbroken, exact)]
    assert math.isclose(*norms, rel_tol=0.05)


def test_a_resume_takes_the_new_learning_rate(train, models, tmp_path):
    (saved,) = train(models["llama"], [], [make_step(1)], save=tmp_path)
    (resumed,) = train(models["llama"], ["learner.lr=0"], [make_step(2)], load=tmp_path)
    assert reference.largest_difference(saved["weights"], resumed["weights"]) == 0


@pytest.mark.slow
def test_logprobs_of_the_real_smollm2(train):
    settings = load_config().model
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
