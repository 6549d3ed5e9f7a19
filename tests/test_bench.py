"""`asyncrl bench`, and the benchmarks that are cheap enough to run small. None is timed."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from asyncrl.commands.bench import BenchOptions
from asyncrl.commands.bench.measure import work_of
from asyncrl.commands.bench.show import as_text
from asyncrl.commands.plan.costs import Costs
from asyncrl.commands.plan.workload import GroupShape
from asyncrl.config import load_config
from asyncrl.models.source import open_architecture
from asyncrl.records.folder import RunFolder
from asyncrl.records.samples import write_samples
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from tests.conftest import command
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.emulated import Emulation
from tests.support.emulated.run import run_emulated


def shapes_in(folder, steps):
    shapes = {}
    for row in read_samples(folder):
        if row["step"] <= steps:
            shapes.setdefault(row["group"], []).append((len(row["tokens"]), row["advantage"]))
    return {n: ([x for x, _ in each], any(a for _, a in each)) for n, each in shapes.items()}


@pytest.mark.slow
def test_both_runs_do_the_same_work_and_the_planner_takes_the_result(task, tmp_path, cli):
    folder = tmp_path / "bench"
    settings = [*task, "staleness.max_lag=2", "rollout.max_new_tokens=60", "run.steps=1"]
    done = command("bench", *settings, f"run.dir={folder}", "--steps=4", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result == json.loads((folder / "bench.json").read_text())
    assert (result["warmup"], result["steps"]) == (4, 4)

    recorded, repeated = (shapes_in(folder / name, 8) for name in ("synchronous", "configured"))
    assert len({length for lengths, _ in recorded.values() for length in lengths}) > 5
    assert repeated == {number: recorded[number % 16] for number in repeated}
    for name in ("synchronous", "configured"):
        figures, rows = result[name], read_jsonl(folder / name / "metrics.jsonl")[4:8]
        assert figures["tokens"] == sum(8 * row["tokens/response"] for row in rows)
        seconds = sum(row["step_s"] for row in rows)
        assert figures["tokens_per_s_per_device"] == pytest.approx(figures["tokens"] / seconds / 2)
        assert figures["mfu"] == pytest.approx(figures["flops_per_s"] / 2 / result["peak_flops"])
        assert figures["greatest_lag"] <= figures["max_lag"]
        assert not list((folder / name / "checkpoints").iterdir())
    assert result["synchronous"]["max_lag"] == 0 < result["configured"]["mean_lag"]
    assert f"Speed-up: {result['speedup']:.2f}x" in as_text(result)

    copy = tmp_path / "copy.json"
    copy.write_text(done.stdout)
    small = [*settings, "batch.prompts=64", "batch.samples_per_prompt=128", "--json"]
    for source in ([folder / "bench.json"], [copy, "--lengths", folder]):
        code, out, errors = cli("plan", *small, "--costs", *source)
        assert code == 0, errors
        assert json.loads(out)["costs"] == result["costs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps=1"], "--steps"),
        (["--lengths=nowhere.txt"], "--lengths"),
        (["--submit", "--json"], "bench.json"),
        (["env.fn=my.py:Env"], "not episodes"),
    ],
)
def test_bad_input_is_refused(cli, task, tmp_path, arguments, message):
    code, _, errors = cli("bench", *task, *arguments)
    assert (code, message in errors) == (2, True)
    assert not (tmp_path / "runs").exists()


def test_model_flops_are_those_that_torch_counts(task, task_folder, tmp_path):
    config, folder = load_config(None, task), RunFolder(tmp_path)
    model = SimpleNamespace(architecture=open_architecture(config.model))
    checked = SimpleNamespace(config=config, folder=folder, model=model)
    for step, advantages in enumerate([[0.0], [1.0], [1.0, -1.0]]):
        responses = [Trajectory(advantage=advantage) for advantage in advantages]
        for response in responses:
            response.extend([7] * 4, [0.0] * 4, 0)
        group = Group(0, 0, 0, Prompt("", 0, Ints([7] * 6), "{}"), responses)
        write_samples(folder.samples_of(step), step, [group])

    plain = reference.load(task_folder / "model")
    with FlopCounterMode(display=False) as counter:
        plain(torch.full((1, 10), 7), logits_to_keep=4)
    attention = 2 * 4 * (4 * 16) * 10**2 / 2  # layers x 4 x width x pairs
    forward = counter.get_flop_counts()["Global"][torch.ops.aten.mm] + attention
    assert (work_of(checked, 0).flops, work_of(checked, 1).flops) == (forward, 4 * forward)
    assert work_of(checked, 2).flops < work_of(checked, 2, shares=False).flops == 8 * forward
    assert work_of(checked, 2).tokens == 8


@pytest.mark.slow
def test_an_emulated_fleet_keeps_fixed_lengths_under_the_bound(tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "ASYNCRL_EMULATION"):
        monkeypatch.setenv(name, "")  # so that they are put back
    shapes = [
        GroupShape(20, [30, 200]),
        GroupShape(20, [1, 64], has_signal=False),
        GroupShape(20, [900, 65]),
    ]
    settings = ["batch={prompts: 3, samples_per_prompt: 2}"]
    settings += ["rollout.max_new_tokens=900", "staleness.max_lag=2"]
    emulation = Emulation(Costs(2e-4, 0, 0, 1e-5), copies=2, replicas=3)
    checked = run_emulated(tmp_path, settings, BenchOptions(5, 1, None, shapes), emulation)
    found = shapes_in(checked.folder.root, 6)
    assert found == {number: tuple(shapes[number % 3][1:3]) for number in found}
    assert len(found) == 18
    assert len({span["role"] for span in read_jsonl(checked.folder.timeline)}) == 1 + 3
    assert 0 < max(row["lag/max"] for row in read_jsonl(checked.folder.metrics)) <= 2


@pytest.mark.slow
def test_the_gpu_check_in_its_small_mode():
    check = [sys.executable, "-m", "benchmarks.gpu", "--cpu"]
    done = subprocess.run(check, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in done.stdout
    assert "not GPU figures" in done.stdout
