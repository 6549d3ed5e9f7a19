"""Stopping, resuming, and what a run does when its parts die, freeze or misbehave."""

import json
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import zmq

from asyncrl.queue.resume import read_state
from asyncrl.records.checkpoints import latest_step
from asyncrl.records.folder import RunFolder
from asyncrl.wire import codec, messages
from asyncrl.wire.sockets import MAX_MESSAGE_BYTES
from tests.conftest import assert_sound, command, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples

pytestmark = pytest.mark.slow

ENDLESS = "run.steps=1000000"
LONG = ["rollout.max_new_tokens=200", "rollout.chunk_tokens=16", "staleness.max_lag=2"]


def stop_and_complete(start, run, stop_signal, *overrides):
    """End an endless run properly, so that it can be audited."""
    run.driver.send_signal(stop_signal)
    assert finish(run).status()["state"] == "stopped"
    assert_saved(run)
    run = finish(start(*overrides, f"run.steps={run.status()['step'] + 5}"))
    assert_sound(run.folder)
    return run


def assert_saved(run):
    last_step = read_jsonl(run.folder / "metrics.jsonl")[-1]["step"]
    assert latest_step(RunFolder(run.folder)) == last_step


def is_continued(prefix, samples):
    return any(sample["tokens"][: len(prefix)] == list(prefix) for sample in samples)


def test_stopped_and_resumed_equals_an_unbroken_run(start, task_folder, tmp_path, triggers):
    settings = [*LONG, "learner.megatron_args.adam_eps=1e-5", "checkpoint.keep_last=1"]
    stops = [
        (["learner.tensor_parallel=2"], lambda run: command("stop", run.folder).check_returncode()),
        (
            ["learner.pipeline_parallel=2", "rollout.replicas=2"],
            lambda run: os.kill(run.pid("learner-0"), signal.SIGHUP),
        ),
    ]
    step, halves = 0, []
    for layout, stop in stops:
        run = start(*settings, ENDLESS, *layout, environment=triggers.environment)
        run.wait_for_step(step + 2)
        if step == 0:  # the first stop finds a response of which the queue has two chunks
            triggers.arm("sampling", "hang", tokens=40)
            run.wait_until(lambda: triggers.has_fired("sampling"))
        stop(run)
        finish(run)
        status = json.loads(command("status", run.folder, "--json").stdout)
        step = status["step"]
        assert (status["state"], status["checkpoints"]) == ("stopped", [step])
        state = read_state(RunFolder(run.folder), step)
        assert len(state.groups) <= 3 * 2
        halves += [t for g in state.groups for t in g.trajectories if t.tokens and not t.finish]

    finish(start(*settings, f"run.steps={step + 4}", "learner.data_parallel=2"))
    assert_sound(run.folder)
    samples = read_samples(run.folder)
    assert halves
    assert all(is_continued(half.tokens, samples) for half in halves)
    times = [row["time_s"] for row in read_jsonl(run.folder / "metrics.jsonl")]
    assert times == sorted(times)

    unbroken, _ = reference.replay(task_folder / "model", samples, eps=1e-5)
    final = dict(reference.load(run.folder / "model").named_parameters())
    assert reference.largest_difference(final, unbroken.named_parameters()) < 5e-5

    command("export", run.folder, tmp_path / "out").check_returncode()
    exported = reference.load(tmp_path / "out").named_parameters()
    assert reference.largest_difference(final, exported) == 0


def test_a_killed_replica_costs_at_most_a_chunk(start, triggers):
    settings = [*LONG, "rollout.replicas=2", "learner.lr=1e-5", "faults.frozen_s=240"]
    run = start(*settings, ENDLESS, environment=triggers.environment, is_piped=True)
    run.wait_for_step(2)

    def pids():
        return {role["pid"] for role in run.status()["roles"] if role["pid"]}

    learner, first_pids = run.pid("learner-0"), pids()
    triggers.arm("sampling", "confess_and_die", tokens=60)
    run.wait_until(lambda: pids() - first_pids)
    (successor,), killed_at = pids() - first_pids, run.status()["step"]
    os.kill(successor, signal.SIGSTOP)  # so that training has to go on without it
    run.wait_until(lambda: run.status()["step"] > killed_at + 3)
    assert not run.all_ready()
    os.kill(successor, signal.SIGCONT)
    run.wait_until(run.all_ready)
    assert run.pid("learner-0") == learner

    assert command("set", run.folder, "batch.prompts=1").returncode == 2
    command("set", run.folder, "rollout.replicas=1").check_returncode()
    run.wait_until(lambda: len(run.status()["roles"]) == 3)
    run.wait_for_step(run.status()["step"] + 3)
    assert run.status()["restarts"] == 1

    run.close_pipe()  # Ctrl-C ends a `tee` too
    stop_and_complete(start, run, signal.SIGINT, *settings)
    sampled = json.loads((triggers.folder / "sampling.confession").read_text())
    samples = read_samples(run.folder)
    assert max(map(len, sampled)) > 60
    assert all(is_continued(tokens[:-16], samples) for tokens in sampled)


def test_a_few_faults_of_the_chaos_benchmark():
    kinds = ["a tool is slow", "the judge answers 429", "learner gets SIGSTOP", "the disk fills"]
    kinds += ["a reward leaves a child", "the reward's file is edited"]
    chaos = [sys.executable, "-m", "benchmarks.chaos", "--seed", "2", "--only", *kinds]
    result = subprocess.run(chaos, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 rows lost" in result.stdout


def test_a_killed_sglang_server_is_replaced(start, sglang_python):
    settings = [*LONG, "learner.lr=1e-5"]
    weights = "weights={transport: collective, cache: keep}"  # so its group has to form again
    run = start(*settings, "rollout.engine=sglang", weights, ENDLESS)
    run.wait_for_step(3)
    # A response goes on across an update. Which one does depends on timing, so wait for the first.
    run.wait_until(lambda: any(len(set(x["versions"])) > 1 for x in read_samples(run.folder)))
    listening = [c for p in run.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert {link.laddr.ip for link in listening} == {"127.0.0.1"}
    next(p for p in run.processes() if "serve_sglang.py" in " ".join(p.cmdline())).kill()
    run.wait_until(lambda: run.status()["restarts"] == 1)
    run.wait_for_step(run.status()["step"] + 6)
    assert "The SGLang server" in run.output
    stop_and_complete(start, run, signal.SIGUSR1, *settings)


def test_a_replica_that_fails_to_load_or_ignores_an_update(start, triggers):
    settings = ["staleness.max_lag=0", "rollout.temperature=1.3", "rollout.max_running=3"]
    run = start(ENDLESS, *settings, environment=triggers.environment)
    run.wait_for_step(1)
    triggers.arm("loading", "raise")
    run.wait_until(lambda: run.status()["restarts"] == 1)
    run.wait_for_step(run.status()["step"] + 2)
    rows = read_jsonl(run.folder / "metrics.jsonl")
    assert max(row["mismatch/abs_logprob_gap"] or 0 for row in rows) < 1e-4
    assert "ALARM" not in run.output
    triggers.arm("loading", "discard", repeat=True)
    run.wait_until(lambda: "ALARM: in step" in run.output)


def test_a_spinning_engine_is_restarted_and_a_stall_is_explained_and_saved(start, triggers):
    run = start(ENDLESS, "faults.stall_s=3", environment=triggers.environment)
    run.wait_for_step(1)
    triggers.arm("sampling", "spin")
    run.wait_until(lambda: run.status()["restarts"] or run.status()["state"] == "failed")
    assert "rollout-0 made no progress for faults.stall_s=3, waiting for its engine" in run.output
    assert "in strike" in (run.folder / "logs" / "stall.txt").read_text()
    run.wait_for_step(run.status()["step"] + 3)

    triggers.arm("publishing", "hang")
    assert_saved(finish(run, code=1))
    for expected in [
        "error: The run stalled",
        "queue is waiting for a replica to serve version",
        "learner-0 is waiting for the queue",
        "rollout-0 is waiting for the learner to send weights",
        " admitted, ",
        "The stack of queue",
    ]:
        assert expected in run.output
    assert run.status()["state"] == "failed"
    assert "error: The run stalled" in command("status", run.folder).stdout


@pytest.mark.extended
def test_a_slow_start_and_a_slow_step_are_no_stall(start, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ndef score(solution_str):\n    time.sleep(3)\n    return len(solution_str)\n"
    )
    settings = ["run.steps=1", "batch.prompts=1", "batch.samples_per_prompt=2", "faults.stall_s=2"]
    run = finish(start(*settings, f"reward.fn={tmp_path / 'slow.py'}:score"))
    assert read_jsonl(run.folder / "metrics.jsonl")[0]["step_s"] > 2
    assert run.status()["restarts"] == 0


def test_a_second_ctrl_c_exits_at_once(start, triggers):
    run = start(ENDLESS, environment=triggers.environment)
    run.wait_for_step(1)
    triggers.arm("saving", "hang")
    run.driver.send_signal(signal.SIGINT)
    run.wait_until(lambda: triggers.has_fired("saving"))
    run.driver.send_signal(signal.SIGINT)
    finish(run, code=1)
    assert "Interrupted" in run.output
    assert list((run.folder / "checkpoints").iterdir()) == []


def test_bad_rewards_are_set_aside_and_never_trained(start, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "import time\n"
        "def score(solution_str, extra_info):\n"
        "    kind = extra_info['kind']\n"
        "    if kind == 'raises':\n"
        "        raise OSError('no judge \\x1b[2J \\udc80')\n"
        "    time.sleep(60 * (kind == 'hangs'))\n"
        "    return float('nan') if kind == 'nan' else len(solution_str)\n"
    )
    kinds = ["raises", "hangs", "nan", *["fine"] * 7]
    rows = [{"prompt": f"w{n}", "extra_info": {"kind": kind}} for n, kind in enumerate(kinds)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [f"reward.fn={tmp_path / 'flaky.py'}:score", f"data.train={tmp_path / 'rows.jsonl'}"]
    run = finish(start(*files, "reward.timeout_s=0.5", "run.steps=5", "batch.samples_per_prompt=2"))
    assert run.status()["restarts"] == 0
    assert_sound(run.folder)
    ledger = read_jsonl(run.folder / "ledger.jsonl")
    reasons = {entry["row"]: entry["reason"] for entry in ledger if entry["fate"] == "set_aside"}
    assert reasons == {0: "reward_error", 1: "reward_error", 2: "non_finite_reward"}
    traceback = next(entry["detail"] for entry in ledger if entry["row"] == 0)
    assert "raise OSError('no judge" in traceback
    assert "OSError: no judge" in traceback
    assert r"OSError: no judge \x1b[2J" in run.output
    assert min(sample["row"] for sample in read_samples(run.folder)) == 3
    assert len(list((run.folder / "rejected").iterdir())) >= 3


@pytest.mark.extended
def test_at_512_prompts_rare_failures_are_ridden_out_and_total_failure_saves(start, tmp_path):
    broken = tmp_path / "broken"
    (tmp_path / "flaky.py").write_text(
        "import os, time\n"
        "def score(solution_str, extra_info):\n"
        f"    assert extra_info['n'] % 40 != 0 and not os.path.exists({str(broken)!r})\n"
        "    time.sleep(60 * (extra_info['n'] % 40 == 1))\n"
        "    return len(solution_str)\n"
    )
    rows = [{"prompt": f"w{n % 50}", "extra_info": {"n": n}} for n in range(4000)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"reward.fn={tmp_path / 'flaky.py'}:score", f"data.train={tmp_path / 'rows.jsonl'}"]
    settings += ["batch.prompts=512", "reward.timeout_s=1", "rollout.max_running=512"]
    run = start(*settings, "rollout.max_new_tokens=4", ENDLESS)
    run.wait_for_step(3)
    rare = [x for x in read_jsonl(run.folder / "ledger.jsonl") if x["fate"] == "set_aside"]
    assert {entry["row"] % 40 for entry in rare} == {0, 1}
    broken.touch()
    assert_saved(finish(run, code=1))
    lost = [x for x in read_jsonl(run.folder / "ledger.jsonl") if x["fate"] == "set_aside"]
    assert len(rare) < len(lost) <= len(rare) + 512
    print(f"{len(rare)} set aside in 3 steps, and then {len(lost) - len(rare)}")

    broken.unlink()
    finish(start(*settings, "rollout.max_new_tokens=4", f"run.steps={run.status()['step'] + 2}"))
    assert_sound(run.folder, rows=4000)


def test_a_bad_gradient_is_skipped_and_repeats_stop_the_run(start, triggers):
    settings = ["learner.pipeline_parallel=2", "checkpoint.every_steps=1", "learner.lr=1e-5"]
    run = start(*settings, ENDLESS, "faults.max_repeats=3", environment=triggers.environment)
    run.wait_for_step(1)
    triggers.arm("training", "poison_gradient")
    run.wait_until(lambda: "Skipped step" in run.output)
    run.wait_for_step(run.status()["step"] + 5)
    triggers.arm("training", "poison_gradient", repeat=True)
    finish(run, code=1)
    assert "error: The gradient was not finite in 3 steps in a row" in run.output
    assert run.status()["restarts"] == 0
    skipped = [row["step"] for row in read_jsonl(run.folder / "metrics.jsonl") if row["skipped"]]
    assert len(skipped) >= 4
    assert all((run.folder / "rejected" / f"step-{n:06d}.parquet").exists() for n in skipped)

    finish(start(*settings, f"run.steps={skipped[-1] + 4}"))
    assert_sound(run.folder)
    assert all(p.isfinite().all() for p in reference.load(run.folder / "model").parameters())
    assert all(torch.tensor(s["logprobs"]).isfinite().all() for s in read_samples(run.folder))


def test_the_best_checkpoint_is_kept(start, task_folder, tmp_path):
    # Training raises the share of even words, and this evaluation rewards the opposite.
    reward = (task_folder / "reward.py").read_text() + (
        "def contrary(data_source, solution_str):\n"
        "    score = compute_score(None, solution_str, None, None)\n"
        "    return -score if data_source == 'held' else score\n"
    )
    (tmp_path / "reward.py").write_text(reward)
    (tmp_path / "held.jsonl").write_text((task_folder / "data.jsonl").read_text())
    files = [f"reward.fn={tmp_path / 'reward.py'}:contrary", f"data.eval={tmp_path / 'held.jsonl'}"]
    settings = ["run.steps=40", "eval.every_steps=4", "checkpoint.keep_last=1", "learner.lr=3e-3"]
    run = finish(start(*files, *settings))
    evals = read_jsonl(run.folder / "evals.jsonl")[1:]
    best = max(evals, key=lambda row: (row["reward/mean"], row["version"]))["version"]
    assert best < 40
    names = sorted(path.name for path in (run.folder / "checkpoints").iterdir())
    assert names == [f"step-{best:06d}", "step-000040"]
    assert f"Step {best} " in command("export", run.folder, "--step", "best").stdout


def test_the_door_is_closed_and_two_runs_share_a_host(start, task):
    run, neighbour = start(ENDLESS), start(ENDLESS, "learner.pipeline_parallel=2", name="other")
    run.wait_for_step(1)
    neighbour.wait_for_step(1)
    second = command("train", *task, f"run.dir={run.folder}")
    assert (second.returncode, "another run is using" in second.stderr) == (2, True)

    status = json.loads(command("status", run.folder, "--json").stdout)
    assert {role["name"] for role in status["roles"]} == {"queue", "learner-0", "rollout-0"}
    key_file = run.folder / ".live" / "key"
    key = key_file.read_bytes()
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    ports = {}
    for process in run.processes() + neighbour.processes():
        assert key.decode() not in " ".join([*process.cmdline(), *process.environ().values()])
        for link in process.net_connections():
            assert link.laddr.ip == "127.0.0.1"
            if link.status == "LISTEN":
                ports[process.pid] = link.laddr.port

    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://127.0.0.1:{ports[run.pid('queue')]}")
        stranger.send(codec.encode(messages.Halt(), (neighbour.folder / ".live/key").read_bytes()))
        stranger.send(codec.sign(b"\xc1 not msgpack", key))
        stranger.send(codec.sign(bytes(MAX_MESSAGE_BYTES), key))
        stranger.send(codec.encode(messages.StepDone(1, False, {}), key))
        expected = {"unsigned": 1, "malformed": 1, "oversized": 1, "unexpected": 1}
        run.wait_until(lambda: run.status()["refused"] == expected)
    run.wait_for_step(run.status()["step"] + 3)

    run.driver.kill()
    deadline = time.monotonic() + 30
    while run.processes() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert run.processes() == []
    assert json.loads(command("status", run.folder, "--json").stdout)["state"] == "killed"
    assert not any(key in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    neighbour.wait_for_step(neighbour.status()["step"] + 3)
    assert neighbour.status()["restarts"] == 0
