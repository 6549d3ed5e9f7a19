"""These are the settings and the steps with which the objectives beyond GRPO are tested."""

import random

import numpy as np
import pytest

from asyncrl.algo.load import load_advantage
from asyncrl.algo.own_advantage import set_advantage
from tests.learner.common import make_step
from tests.learner.plain_objectives import PlainLearner
from tests.made_up import LOSSES_FILE
from tests.support import reference

# OTHER stands for a model of the policy's shape, with other weights.
WAYS = {
    "gae": [
        "algo={advantage: gae, loss: ppo, gamma: 0.95, gae_lambda: 0.8, kl_reward_coef: 0.1}",
        "critic={lr: 0.003, warmup_steps: 1}",
    ],
    "gae-streamed": ["algo={advantage: gae, whiten: false}", "critic={lr: 0.003, path: OTHER}"],
    "reinforce_pp": ["algo={advantage: reinforce_pp, kl_reward_coef: 0.1, reference: OTHER}"],
    "remax": ["algo={advantage: remax, kl_reward_coef: 0.1}"],
    "grpo-with-kl": ["algo={kl_reward_coef: 0.1, reference: OTHER}"],
    "distil": ["algo={teacher: somewhere, teacher_coef: 0.3}"],
    "distil-alone": ["algo={teacher: somewhere, advantage: none}"],
    "dpo": ["algo={loss: dpo, preference_beta: 0.5, reference: OTHER}"],
    "ipo": ["algo={loss: ipo}"],
    "simpo": ["algo={loss: simpo, preference_margin: 0.3}"],
    "own": [f"algo.advantage={LOSSES_FILE}:early_tokens_first"],
}


def settings_of(way, other):
    return [text.replace("OTHER", f"'{other}'") for text in WAYS[way]]


def steps_for(config, count=3):
    """Make steps with observations, tied rewards, rewards for tokens, and a teacher for some."""
    steps, advantage = (
        [make_step(seed) for seed in range(count)],
        load_advantage(config.algo.method.advantage),
    )
    chance = random.Random(0)
    for group in [group for rounds in steps for groups in rounds for group in groups]:
        long = group.trajectories[-1]
        long.observations.append((3, 9))
        placed = np.zeros(len(long.tokens), np.float32)
        placed[[2, 20]] = 0.5, -0.25
        long.streams["token_rewards"] = placed.tobytes()
        for response in group.trajectories:
            response.reward = 1.0 if group.id == 2 else chance.choice([0, 0.25, 0.5, 1, 2])
            if group.id != 1:
                teacher = [chance.uniform(-6, -3) for _ in response.tokens]
                response.streams["teacher_logprobs"] = np.float32(teacher).tobytes()
        for response, own in zip(group.trajectories, advantage(group.trajectories), strict=True):
            set_advantage(response, own)
    steps[-1].append([steps[-1][0].pop()])
    del steps[-1][-1][0].trajectories[1:]  # This round has fewer responses than there are ranks.
    return steps


def plain_results(config, steps):
    """Return each step's metrics, gradient, weights and critic, as transformers computes them."""
    learner = PlainLearner(config)
    return [
        (
            *learner.step(rounds),
            reference.weights_of(learner.policy),
            reference.weights_of(learner.critic) if learner.critic else {},
        )
        for rounds in steps
    ]


def assert_as_plain(results, expected, compare_gradients=True):
    for ours, (metrics, gradients, weights, critic) in zip(results, expected, strict=True):
        skipped, found = ours["result"]
        assert not skipped
        assert {name: found[name] for name in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-5)
        if gradients is not None and compare_gradients:
            assert metrics["grad_norm"] > 0.01
            assert reference.largest_difference(ours["gradients"], gradients) < 5e-6
        assert reference.largest_difference(ours["weights"], weights) < 2e-5
        if critic:
            assert reference.largest_difference(ours["critic"], critic) < 5e-5
