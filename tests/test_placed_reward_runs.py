"""A critic learns from a game's rewards for each turn, in a run that is stopped and resumed."""

import numpy as np
import pytest

from tests.conftest import assert_sound, command, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.tiny import WORDS, make_model

pytestmark = pytest.mark.slow
STEPS = 8
GAME = """
import os, time
class Game:
    def __init__(self, gate): self.gate, self.turn = gate, 0
    def reset(self, row):
        # The run cannot pass its fourth step before the test has stopped it.
        Game.played = getattr(Game, "played", 0) + 1
        is_late = Game.played > 16
        while is_late and not os.path.exists(self.gate): time.sleep(0.05)
    def step(self, action):
        self.turn += 1
        return "w1 w2", self.turn + action.split().count("w0") / 8, self.turn == 3
"""
W0 = 5  # the id of that word


def earned_by_token(sample):
    """Work out from a sample's tokens alone what the game gave for each of them."""
    tokens, is_sampled = np.array(sample["tokens"]), np.array(sample["loss_mask"])
    edges = np.flatnonzero(np.diff(is_sampled, prepend=False, append=False)).reshape(-1, 2)
    earned = np.zeros(len(tokens))
    for turn, (start, end) in enumerate(edges, start=1):
        earned[end - 1] = turn + (tokens[start:end] == W0).sum() / 8
    return earned


def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(start, tmp_path):
    model = make_model(tmp_path / "model", known=WORDS[:3])  # so that its turns end soon
    (tmp_path / "game.py").write_text(GAME)
    settings = [f"model.path={model}", f"env.fn={tmp_path / 'game.py'}:Game", "reward.fn=env"]
    settings += [f"env.args.gate={tmp_path / 'gate'}", "env.timeout_s=300"]
    settings += ["algo={advantage: gae, kl_reward_coef: 0.1, gamma: 0.9, gae_lambda: 0.8}"]
    settings += ["critic={warmup_steps: 1, lr: 1e-3}", "batch={prompts: 4, samples_per_prompt: 1}"]
    settings += [
        f"run.steps={STEPS}",
        "rollout.max_new_tokens=60",
        "learner.megatron_args.adam_eps=1e-5",
    ]
    run = start(*settings)
    run.wait_for_step(2)
    assert command("stop", run.folder).returncode == 0
    assert finish(run).status()["state"] == "stopped"
    (tmp_path / "gate").touch()
    folder = finish(start(*settings)).folder
    assert_sound(folder)

    samples = read_samples(folder)
    assert max(sample["turns"] for sample in samples) == 3
    for sample in samples:
        earned = earned_by_token(sample)
        assert np.frombuffer(sample["token_rewards"], np.float32).tolist() == earned.tolist()
        assert sample["reward"] == earned.sum()

    result = command("replay", folder, "--start=0", f"--out={tmp_path / 'replay'}")
    assert result.returncode == 0, result.stderr
    recorded, replayed = (
        [row["critic/loss"] for row in read_jsonl(each / "metrics.jsonl")]
        for each in (folder, tmp_path / "replay")
    )
    assert len(recorded) == STEPS and replayed == pytest.approx(recorded, rel=1e-4)
    first, final, unbroken = (
        reference.weights_of(reference.load(each / "model"))
        for each in (tmp_path, folder, tmp_path / "replay")
    )
    assert reference.largest_difference(final, first) > 1e-3
    assert reference.largest_difference(final, unbroken) < 2e-5
