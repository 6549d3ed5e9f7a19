"""Sweeps, and the ranking that ends them. Most runs here are records that a test writes."""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from asyncrl import RunError, load_config
from asyncrl.commands.report import curves
from asyncrl.commands.report.ranking import rank
from asyncrl.commands.sweep import runners
from asyncrl.commands.sweep.grid import combinations
from asyncrl.config import dump_config
from asyncrl.config.schedule import learning_rate
from asyncrl.records.folder import RunFolder, SweepFolder
from tests.conftest import assert_sound, command
from tests.support.audit import read_jsonl, read_samples

RATES = "--over=learner.lr=0.01,0.04,0.02,0.03"


def write_run(config, state="finished"):
    """The reward rises by the peak rate in each step, and a step takes 1 + the seed seconds."""
    folder, steps = RunFolder(config.run.dir), range(1, config.run.steps + 1)
    (folder.checkpoints / f"step-{config.run.steps:06d}").mkdir(parents=True)
    folder.mark({})
    folder.config.write_text(dump_config(config))

    def kl_at(step):
        return {"kl/teacher": 1 - step * config.learner.lr} if config.distils else {}

    same = {"step_s": 1 + config.run.seed, "tokens/response": 10, "lag/mean": 1.5, "devices": 36}
    same |= {"busy/learner": 1, "busy/rollout": 1, "groups/admitted": 0, "time_s": 0}
    rows = [
        same
        | {"step": step, "reward/mean": step * config.learner.lr}
        | {"lr": learning_rate(config, config.learner.lr, step)}
        | kl_at(step)
        for step in steps
    ]
    folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    scored = {"set": "held-out", "prompts": 1, "samples": 1, "reward/errors": 0}
    evals = [scored | {"version": v, "reward/mean": v * config.learner.lr} for v in [0, *steps]]
    evals = [row | kl_at(row["version"]) for row in evals]
    folder.evals.write_text("".join(json.dumps(x) + "\n" for x in evals if config.eval.every_steps))
    status = {"state": state, "steps": config.run.steps, "time": 0, "host": ""}
    folder.status.write_text(json.dumps(status))


@pytest.fixture
def sweep(cli, monkeypatch, no_fsync):
    """Runs the command with `write_run` for training. `sweep.runs` has each rate and length."""

    def train(config):
        if config.learner.lr in sweep.failing:
            raise RunError("The reward raised.\nA traceback.")
        sweep.runs.append((config.learner.lr, config.run.steps))
        shutil.rmtree(RunFolder(config.run.dir).checkpoints, ignore_errors=True)
        write_run(config, "stopped" if len(sweep.runs) == sweep.stops_at else "finished")

    def sweep(*words):
        sweep.runs = []
        return cli("sweep", "run.dir=out", "run.steps=16", "data.eval=held-out.jsonl", *words)

    sweep.failing, sweep.stops_at = [], None
    monkeypatch.setattr(runners, "run", train)
    monkeypatch.setattr("asyncrl.commands.sweep.preflight", lambda config, purpose: None)
    return sweep


@pytest.mark.parametrize(("every", "kind"), [(1, "held-out KL"), (0, "KL")])
def test_distillation_without_a_reward_is_ranked_by_the_lowest_kl(sweep, every, kind):
    settings = ["algo.teacher=large", "algo.advantage=none", "reward.fn=none"]
    code, text, _ = sweep(*settings, f"eval.every_steps={every}", RATES, "--halve", "--target=0.5")
    assert (code, sweep.runs[-1]) == (0, (0.04, 16))
    assert f"0.04_seed-0 reached a {kind} to the teacher of 0.5 soonest" in text


def test_a_sweep_ends_with_one_table_and_one_report(sweep, cli):
    code, text, _ = sweep("--over=learner.lr=0.01,0.05", "--seeds=3", "--target=0.5")
    assert (code, len(sweep.runs)) == (0, 6)
    first, second = (re.split(r"\s{2,}", line.strip()) for line in text.splitlines()[1:3])
    # The middle seed takes 10 steps of 2 s on 36 devices, and a step has 4 x 8 x 10 tokens.
    assert " | ".join(first) == (
        "lr=0.05 | 16 | 0.800 | 0.800 to 0.800 | 20.0 s | 0.2 | 3 of 3 | 160 | 1.5"
    )
    assert (second[0], *second[4:7]) == ("lr=0.01", "-", "-", "0 of 3")
    answer = "lr=0.05 reached an evaluation of 0.5 soonest, in 20.0 s and 0.2 device-hours"
    assert answer in text
    assert answer in Path("out/report.html").read_text("utf-8")
    assert cli("report", "out", "--target=9")[0] == 0
    assert "No setting reached an evaluation of 9" in Path("out/report.html").read_text("utf-8")


def test_seeds_are_a_band_around_their_mean(sweep):
    sweep("--seeds=2", "learner.lr=0.01")
    ranking = rank(SweepFolder(Path("out")).runs(), None)
    assert ranking.target == 0.144  # nine tenths of the gain
    charts = {title: figure for title, _, figure in curves.all_of(ranking)}
    band, line = charts["Evaluation by time"].data
    means = dict(zip(line.x, line.y, strict=True))
    assert (means[16], means[32]) == pytest.approx((0.12, 0.16))  # as each seed ends
    assert [y for x, y in zip(band.x, band.y, strict=True) if x == 16] == [0.16, 0.08]
    assert charts["Reward by device-hours"].data[1].x[-1] == pytest.approx(0.32)


def test_a_stopped_sweep_resumes_and_can_be_widened(sweep):
    sweep.stops_at = 2
    code, text, _ = sweep("--over=learner.lr=0.01,0.02,0.03")
    assert (code, len(sweep.runs), "The sweep has stopped" in text) == (0, 2, True)
    sweep.stops_at = None
    assert sweep(RATES, "faults.stall_s=50")[0] == 0
    assert sweep.runs == [(0.04, 16), (0.02, 16), (0.03, 16)]
    assert (sweep(RATES)[0], sweep.runs) == (0, [])
    code, _, error = sweep(RATES, "batch.prompts=9")
    assert (code, "has trained with another batch.prompts" in error, sweep.runs) == (2, True, [])


def test_a_failed_run_is_named_and_the_others_go_on(sweep):
    sweep.failing = [0.04]
    code, text, error = sweep(RATES, "--halve")
    assert (code, sweep.runs[-1]) == (1, (0.03, 16))
    assert "learner.lr-0.04_seed-0: The reward raised.\nTo go on" in error
    assert "report.html" in text


@pytest.mark.parametrize("every_steps", [0, 1], ids=["by reward", "by evaluation"])
def test_halving_stops_the_worse_half_and_keeps_the_schedule(sweep, every_steps):
    words = [RATES, "--halve", "learner.lr_schedule=linear", f"eval.every_steps={every_steps}"]
    sweep.stops_at = 6
    sweep(*words)
    seen, sweep.stops_at = sweep.runs[:-1], None
    assert sweep(*words)[0] == 0
    rounds = [(0.01, 4), (0.04, 4), (0.02, 4), (0.03, 4), (0.04, 8), (0.03, 8), (0.04, 16)]
    assert seen + sweep.runs == rounds
    stopped = read_jsonl(Path("out/learner.lr-0.01_seed-0/metrics.jsonl"))
    assert stopped[-1]["lr"] == pytest.approx(0.01 * (1 - 3 / 16))


def test_values_may_be_lists_mappings_and_any_text(tmp_path):
    over = [
        "learner.betas=[0.9, 0.99],[0.5,0.9]",
        "algo={correction: none, kl_coef: 1},{}",
        "data.system_prompt='a, b','../$(x) <b>',../$(x)-<b>," + "long" * 99,
    ]
    found = combinations(lambda more: load_config(None, more), over, 2, tmp_path)
    first = found[0].configs[1]
    assert (first.learner.betas, first.algo.kl_coef, first.run.seed) == ((0.9, 0.99), 1, 1)
    assert [x.configs[0].data.system_prompt for x in found[:2]] == ["a, b", "../$(x) <b>"]
    folders = {folder.root for x in found for folder in x.folders}
    assert (len(folders), {folder.parent for folder in folders}) == (32, {tmp_path})
    assert all(re.fullmatch(r"[\w.-]{1,120}", folder.name) for folder in folders)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Say what to compare"),
        (["--over=learner.lr"], "--over looks like"),
        (["--over=learner.lr=[1,2"], "--over looks like"),
        (["--over=learner.lr=1],[2"], "--over looks like"),
        (["--over=learner.lr=1,1"], "a value twice"),
        ([RATES, RATES], "a key twice"),
        (["--over=run.seed=1,2"], "Use --seeds"),
        (["--over=staleness.maxlag=1,2"], "Did you mean staleness.max_lag"),
        (["--over=staleness.lead=1,9"], "With staleness.lead=9: staleness: lead=9 must be"),
        ([RATES, "--seeds=251"], "at most 1,000"),
        (["--over=run.steps=4,8", "--halve"], "run.steps cannot be swept"),
    ],
)
def test_bad_input_is_refused_before_any_run(sweep, words, message):
    code, _, error = sweep(*words)
    assert (code, message in error, sweep.runs, Path("out").exists()) == (2, True, [], False), error


def test_a_combination_that_preflight_refuses_stops_the_sweep_at_once(cli, task):
    code, _, error = cli("sweep", *task, "run.dir=out", "--over=learner.tensor_parallel=1,3")
    assert (code, "With learner.tensor_parallel=3" in error, Path("out").exists()) == (
        2,
        True,
        False,
    )


def test_jobs_are_submitted_once_and_awaited(tmp_path, monkeypatch):
    configs = [load_config(None, [f"run.dir={tmp_path / name}"]) for name in "abc"]
    polls_left, submitted = {"a": 3}, []  # a's job is from before a Ctrl-C

    def active_job(folder, or_ending):
        name = folder.root.name
        polls_left[name] = polls_left.get(name, 0) - 1
        if polls_left[name] == 0 and name != "c":
            write_run(configs["abc".index(name)])
        return polls_left[name] > 0

    def submit(config):
        submitted.append(Path(config.run.dir).name)
        polls_left[submitted[-1]] = 2

    monkeypatch.setattr(runners, "active_job", active_job)
    monkeypatch.setattr(runners, "POLL_S", 0)
    assert (list(runners.as_jobs(submit, configs)), submitted) == ([tmp_path / "c"], ["b", "c"])


@pytest.mark.slow
def test_a_real_sweep_halves_and_compares_in_pairs(task, task_folder, tmp_path):
    settings = [*task, "run.steps=4", f"run.dir={tmp_path}", f"data.eval={task_folder}/data.jsonl"]
    settings += ["eval={temperature: 1.0, samples: 2}", "algo={correction: m2po}"]
    result = command("sweep", *settings, "--over=rollout.max_running=3,64", "--halve")
    assert result.returncode == 0, result.stderr
    runs = SweepFolder(tmp_path).runs()
    assert sorted(len(read_jsonl(run.metrics)) for run in runs) == [2, 4]
    for run in runs:
        assert_sound(run.root)
    prompts = [{x["group"]: x["row"] for x in read_samples(run.root)} for run in runs]
    assert [prompts[0][group] for group in range(4)] == [prompts[1][group] for group in range(4)]
    first, second = (
        pq.read_table(run.eval_samples / "version-000000.parquet")["tokens"].to_pylist()
        for run in runs
    )
    assert first == second
    assert len(set(map(tuple, first))) > 15
    assert (tmp_path / "report.html").exists()
