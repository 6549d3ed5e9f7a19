"""How runs end, evaluate and keep checkpoints, on the real queue core with no process."""

import itertools
from types import SimpleNamespace

import pytest

from asyncrl import RunError, load_config
from asyncrl.config.live import LiveSettings
from asyncrl.learner.rounds import RoundCollector
from asyncrl.queue.core import MAX_PENDING_EVALS, MAX_UNWRITTEN_STEPS
from asyncrl.queue.resume import read_state
from asyncrl.records import checkpoints
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from asyncrl.wire import messages as m
from asyncrl.wire.status import Phase
from tests.conftest import assert_sound
from tests.support.audit import audit, read_jsonl, read_samples
from tests.support.simulated.run import DRIVER, LEARNER, ROWS, Odds, SimulatedRun

pytestmark = pytest.mark.usefixtures("no_fsync")
EVALUATED = ["run.steps=12", "eval.every_steps=2"]


def evaluated_versions(run):
    return [row["version"] for row in read_jsonl(run.folder.evals)]


def score_evaluations(run, score_of_version):
    """The evaluation of a version waits for as long as its score is None."""

    def score(task):
        if task.group is not None:
            return run.chance.random(), None
        reward = score_of_version(task.so_far.versions[0])
        return None if reward is None else (reward, None)

    run.score = score


@pytest.mark.parametrize(
    ("steps", "max_lag", "publish_every", "more"),
    [
        (1, 4, 5, []),
        (7, 0, 1, ["rollout.max_running=3"]),
        (2, 1, 2, ["learner.data_parallel=2"]),
        (7, 3, 3, ["rollout.replicas=2"]),
    ],
)
def test_short_runs_end(tmp_path, steps, max_lag, publish_every, more):
    staleness = [f"staleness.max_lag={max_lag}", f"staleness.publish_every={publish_every}"]
    settings = [f"run.steps={steps}", "eval.every_steps=50", *staleness, *more]
    run = SimulatedRun(tmp_path, settings).finish()
    assert_sound(tmp_path, ROWS)
    assert evaluated_versions(run) == [0, steps]
    assert (checkpoints.latest_step(run.folder), run.learner.model_version) == (steps, steps)
    used = {version for sample in read_samples(tmp_path) for version in sample["versions"]}
    assert all(version % publish_every == 0 for version in used)


def test_a_reward_that_always_fails_ends_the_run_with_its_traceback(tmp_path):
    run = SimulatedRun(tmp_path, [])
    traceback = "Traceback:\n    return 1 / 0\nZeroDivisionError: division by zero"
    run.score = lambda task: (None, traceback)
    assert run.run_until() is Phase.FAILED
    assert run.core.failure.startswith("5 groups in a row were set aside")
    assert run.core.failure.endswith(traceback)
    assert run.notes[0].endswith("aside (reward_error): ZeroDivisionError: division by zero")
    assert len(list(run.folder.rejected.iterdir())) >= 5


def test_a_filter_rides_out_a_dry_spell_and_stops_with_the_evidence(tmp_path):
    run = SimulatedRun(tmp_path, ["filter.keep=varied", "filter.patience_steps=8"])
    run.score = lambda task: (run.chance.random() if 6 <= task.group < 14 else 0.0, None)
    assert run.run_until() is Phase.FAILED
    assert "kept none of the last 16 groups" in run.core.failure
    assert "0 ######################################## 64" in run.core.failure
    assert "got 0.0 for" in run.core.failure
    ledger = read_jsonl(run.folder.ledger)
    assert (ledger[0]["reason"], ledger[-1]["reason"]) == ("filtered", "filtered")
    samples = read_samples(tmp_path)
    assert len(samples) >= 16
    assert all(sample["advantage"] != 0 for sample in samples)


def test_only_skipped_steps_in_a_row_end_the_run(tmp_path):
    run = SimulatedRun(tmp_path, ["faults.max_repeats=3"])
    run.is_skipped = lambda step: step in (1, 2, 4, 5, 6)
    assert (run.run_until(), run.step) == (Phase.FAILED, 6)
    assert "not finite in 3 steps in a row" in run.core.failure


def test_an_evaluation_with_no_score_fails_and_is_run_again_once_mended(tmp_path):
    run = SimulatedRun(tmp_path, EVALUATED)
    score_evaluations(run, lambda version: float("nan") if version == 2 else 0.5)
    assert run.run_until() is Phase.FAILED
    assert "No response of the evaluation on held-out could be scored" in run.core.failure
    assert 2 not in evaluated_versions(run)
    score_evaluations(run, lambda version: 0.5)
    run.start()
    assert sorted(evaluated_versions(run.finish())) == [0, 2, 4, 6, 8, 10, 12]


def test_a_slow_evaluation_is_overtaken_only_so_far(tmp_path):
    run, ticks = SimulatedRun(tmp_path, [*EVALUATED, "rollout.replicas=2"]), itertools.count()
    score_evaluations(run, lambda version: None)
    run.run_until(lambda: next(ticks) == 500)
    assert 2 * MAX_PENDING_EVALS <= run.step <= 2 * MAX_PENDING_EVALS + 1
    score_evaluations(run, lambda version: 0.5)
    assert evaluated_versions(run.finish()) == [0, 2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize("keep_best", [True, False])
def test_the_best_checkpoint_is_kept(tmp_path, keep_best):
    run = SimulatedRun(
        tmp_path, [*EVALUATED, f"checkpoint={{keep_last: 1, keep_best: {keep_best}}}"]
    )
    score_evaluations(run, lambda version: {4: 0.9, 6: 0.9}.get(version, 0.1))
    assert checkpoints.saved_steps(run.finish().folder) == ([6, 12] if keep_best else [12])


@pytest.mark.parametrize("seed", range(20))
def test_the_target_ends_the_run_with_its_version_even_as_it_stops(tmp_path, seed):
    run = SimulatedRun(tmp_path, [*EVALUATED, "eval.target=0.8", "rollout.replicas=2"], seed)
    stops = []

    def score_and_stop(version):
        if version == 4 and seed % 2 and not stops:
            stops.append(run.stop())
        return 0.9 if version >= 4 else 0.1

    score_evaluations(run, score_and_stop)
    if run.run_until() is Phase.STOPPED:
        assert stops
        assert evaluated_versions(run) == [0, 2]
        run.start()
    run.finish()
    assert (evaluated_versions(run), run.learner.model_version) == ([0, 2, 4], 4)


def test_a_stop_before_the_learner_has_come_ends_at_once(tmp_path):
    core = SimulatedRun(tmp_path, []).core
    assert core.advance([(DRIVER, m.Halt()), (LEARNER, m.LearnerHello())], now=0).messages == []
    assert core.phase is Phase.STOPPED


def test_a_stop_during_the_last_evaluation_leaves_it_to_a_resume(tmp_path):
    run = SimulatedRun(tmp_path, ["run.steps=2", "eval.every_steps=2"])
    score_evaluations(run, lambda version: None if version == 2 else 0.5)
    run.run_until(lambda: run.core.phase is Phase.LAST_EVALUATIONS)
    run.stop()
    assert run.run_until() is Phase.STOPPED
    score_evaluations(run, lambda version: 0.5)
    run.start()
    assert evaluated_versions(run.finish()) == [0, 2]


def test_a_stop_that_comes_too_late_is_a_finish(tmp_path):
    run = SimulatedRun(tmp_path, ["run.steps=2"])
    run.run_until(lambda: run.step == 2)
    run.stop()
    assert run.run_until() is Phase.FINISHED


def test_live_settings_are_checkpointed_and_a_start_with_others_changes_them(tmp_path):
    run = SimulatedRun(tmp_path, ["run.steps=12"])
    first_config = run.config
    run.change("staleness.max_lag=3", "learner.lr=0.5")
    run.run_until(lambda: run.step == 2)
    run.stop()
    run.run_until()
    assert read_state(run.folder, run.step).live == LiveSettings(1, 3, 1, "wait", 0.5)
    run.config, stopped_at = first_config, run.step
    run.start()
    rows = read_jsonl(run.finish().folder.metrics)
    assert [row["staleness/max_lag"] for row in rows] == [3] * stopped_at + [1] * (12 - stopped_at)


def test_a_change_that_is_taken_back_while_the_learner_starts_reaches_it(tmp_path):
    run = SimulatedRun(tmp_path, ["run.steps=6", "learner.lr=0.1", "checkpoint.every_steps=1"])
    run.run_until(lambda: checkpoints.latest_step(run.folder))
    run.change("learner.lr=0.2")
    run.start()
    run.change("learner.lr=0.1")
    assert {row["lr"] for row in read_jsonl(run.finish().folder.metrics)} == {0.1}


def test_a_slow_disk_holds_training_back(tmp_path):
    run, ticks = SimulatedRun(tmp_path, ["run.steps=20"], odds=Odds(slow_disk=1)), itertools.count()
    run.run_until(lambda: next(ticks) == 500)
    assert MAX_UNWRITTEN_STEPS < run.step <= MAX_UNWRITTEN_STEPS + 2
    run.odds = Odds()
    assert_sound(run.finish().folder.root, ROWS)


def test_a_replica_that_reconnects_is_told_to_start_over_and_a_stranger_is_counted(tmp_path):
    core = SimulatedRun(tmp_path, []).core
    received = [(b"reconnected", m.Serving(0)), (b"stranger", m.StepDone(1, False, {}))]
    assert core.advance(received, now=0).messages == [(b"reconnected", m.Evict("", 0))]
    assert core.status("").refused == {"unexpected": 1}


def test_time_is_counted_on_the_clock_that_the_core_is_given(tmp_path):
    run = SimulatedRun(tmp_path, ["run.steps=3"]).finish()
    rows = read_jsonl(run.folder.metrics)
    assert rows[-1]["time_s"] == pytest.approx(sum(row["step_s"] for row in rows))
    assert run.now / 2 < rows[-1]["time_s"] < run.now


def test_the_audit_excuses_only_the_steps_that_allow(tmp_path):
    run = SimulatedRun(tmp_path, ["run.steps=12", "staleness.overdue=allow"], 1, Odds(0.2))
    run.finish()
    assert_sound(tmp_path, ROWS)
    first, *others = run.folder.metrics.read_text().splitlines(keepends=True)
    run.folder.metrics.write_text(first + "".join(others).replace('"allow"', '"wait"'))
    assert audit(tmp_path, ROWS)["tokens over the bound"] > 0


def collector_of(messages):
    return RoundCollector(load_config(), SimpleNamespace(receive=lambda timeout_s: messages))


def test_a_stop_does_not_hide_the_target_that_comes_right_after_it():
    collector = collector_of([m.Halt(), m.Halt(model_version=4)])
    assert collector.next_round(version=5).halt == m.Halt(model_version=4)


@pytest.mark.parametrize(
    ("versions", "fields", "excused", "wrong_lag"),
    [
        ([3, 4, 5], {}, False, None),
        ([2, 4, 5], {}, False, 3),
        ([2, 4, 5], {}, True, None),
        ([2, 4, 5], {"too_old": 1}, False, None),
        ([2, 4, 5], {"observations": [(0, 1)]}, False, None),
        ([4, 5, 6], {}, True, -1),
    ],
)
def test_the_learner_checks_the_bound_itself(versions, fields, excused, wrong_lag):
    response = Trajectory(tokens=Ints([7, 7, 7]), versions=Ints(versions), **fields)
    group = Group(9, 0, 2, Prompt("", 0, Ints([1]), "{}"), [response], excused)
    collector = collector_of([m.Train(group)])
    if wrong_lag is None:
        assert collector.next_round(version=5).groups == [group]
    else:
        with pytest.raises(
            RunError, match=f"Step 6 was given a token at lag {wrong_lag} in group 9"
        ):
            collector.next_round(version=5)
