"""The learner's tests share these settings and batches, and the comparison with transformers."""

import random

import pytest

from asyncrl.algo.advantages import grpo
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from tests.support import reference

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
TP2, PP2, DP2, CP2, EP2 = (
    f"learner.{kind}_parallel=2" for kind in ("tensor", "pipeline", "data", "context", "expert")
)
SEQUENCE_PARALLEL = "learner.megatron_args.sequence_parallel=true"
DISTRIBUTED_OPTIMIZER = "learner.megatron_args.use_distributed_optimizer=true"
SCALED = {"rope_theta": 100.0, "factor": 128.0, "original_max_position_embeddings": 16}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {"family": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3},
    "qwen2": {"family": "qwen2", "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
    # Neither its vocabulary nor its layers divide by two.
    "mistral": {"family": "mistral", "vocab_size": 67, "num_hidden_layers": 3},
    "moe": {"family": "qwen3_moe", "norm_topk_prob": True},
    "raw-moe": {"family": "qwen3_moe", "norm_topk_prob": False, "tie_word_embeddings": True},
}
RECOMPUTE = [
    "learner.megatron_args.recompute_granularity=full",
    "learner.megatron_args.recompute_method=uniform",
    "learner.megatron_args.recompute_num_layers=1",
]


def make_step(seed, vocabulary=64):
    """Make four groups in three rounds, with every case of sharing, and one without signal."""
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


def assert_matches_reference(folder, steps, results, compare_gradients=True, model=None, slack=1):
    """`slack` multiplies the tolerances, for a model that rounds more."""
    model = model or reference.load(folder)
    optimizer = reference.adamw(model, **ADAM)
    for rounds, ours in zip(steps, results, strict=True):
        samples = as_samples(rounds)
        before = reference.weights_of(model)
        logprobs, gradients, norm = reference.train_step(
            model, optimizer, list(samples.values()), TEMPERATURE, max_norm=0.5
        )
        pairs = zip(samples, logprobs, strict=True)
        expected = {key: values for key, values in pairs if samples[key]["advantage"]}
        skipped, metrics = ours["result"]
        assert not skipped
        assert 0 < metrics["ratio/capped"] < 1
        assert reference.largest_difference(ours["logprobs"], expected) < 2e-5 * slack
        assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5 * slack)
        assert norm > 0.5, "clipping should be active"
        if compare_gradients:
            assert reference.largest_difference(ours["gradients"], gradients) < 1e-6 * slack
        assert reference.largest_difference(before, reference.weights_of(model)) > 5e-4
        after = reference.weights_of(model)
        assert reference.largest_difference(ours["weights"], after) < 3e-6 * slack


def follow_with_peft(model, steps, results):
    """Train a PEFT model on the same steps. After each, compare the norms and yield our result."""
    optimizer = reference.adamw(model, **ADAM)
    for rounds, ours in zip(steps, results, strict=True):
        samples = list(as_samples(rounds).values())
        norm = reference.train_step(model, optimizer, samples, TEMPERATURE, max_norm=0.5)[2]
        assert ours["result"][1]["grad_norm"] == pytest.approx(norm, rel=1e-4)
        yield ours
