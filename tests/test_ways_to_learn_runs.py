"""A whole run that is stopped and resumed ends with the weights of an unbroken learner."""

import signal

import pytest

from tests.conftest import assert_sound, command, finish
from tests.made_up import LOSSES_FILE
from tests.support import reference
from tests.support.audit import read_jsonl
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "algo",
    [
        "advantage: remax, kl_reward_coef: 0.1, reference: 'OTHER'",
        pytest.param("advantage: reinforce_pp, loss: ppo", marks=pytest.mark.extended),
        pytest.param("loss: ipo, reference: 'OTHER'", marks=pytest.mark.extended),
        pytest.param("loss: simpo", marks=pytest.mark.extended),
        pytest.param(f"advantage: '{LOSSES_FILE}:early_tokens_first'", marks=pytest.mark.extended),
    ],
    ids=lambda text: text[:20],
)
def test_a_stopped_run_resumes_to_the_weights_of_its_replay(start, cli, task, tmp_path, algo):
    other = make_model(tmp_path / "other", seed=1)
    settings = [
        f"algo={{{algo}}}".replace("OTHER", str(other)),
        "learner.megatron_args.adam_eps=1e-5",
    ]
    run = start(*settings, "run.steps=1000")
    run.wait_for_step(2)
    run.driver.send_signal(signal.SIGTERM)
    run.driver.wait(timeout=200)
    steps = len(read_jsonl(run.folder / "metrics.jsonl")) + 3
    code, _, error = cli("check", *task, f"run.dir={run.folder}", "algo.advantage=gae")
    assert (code, "algo.advantage was" in error) == (2, True)
    finish(start(*settings, f"run.steps={steps}"))
    assert_sound(run.folder)

    replayed = command("replay", run.folder, "--out", tmp_path / "replay")
    assert replayed.returncode == 0, replayed.stderr
    first, ours, unbroken = (
        reference.weights_of(reference.load(folder))
        for folder in (task[0].partition("=")[2], run.folder / "model", tmp_path / "replay/model")
    )
    assert reference.largest_difference(ours, first) > 1e-3
    assert reference.largest_difference(ours, unbroken) < 2e-5
