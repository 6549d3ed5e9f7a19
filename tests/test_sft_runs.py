"""Whole supervised runs, and the commands that work on their folders."""

import json
import signal

import pytest

import asyncrl
from asyncrl.launch.preflight import preflight
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from tests import emulated_gpu
from tests.conftest import command, finish
from tests.support import reference
from tests.support.audit import read_jsonl
from tests.support.chats import TEMPLATE, cross_entropy, random_chats, write_rows
from tests.support.live_run import LiveRun

pytestmark = pytest.mark.slow

STEPS = 120
ROWS, HELD_OUT = random_chats(10), random_chats(5, seed=1)


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    """These are the tiny task's settings for RL, with chats as the data."""
    folder = tmp_path_factory.mktemp("chats")
    return [
        *task,
        f"data.train={write_rows(folder / 'train.jsonl', ROWS)}",
        f"data.eval={write_rows(folder / 'test.jsonl', HELD_OUT)}",
        f"data.chat_template={TEMPLATE}",
        *("batch.prompts=4", "learner.micro_batch_tokens=16", "learner.lr=3e-3"),
        *(f"run.steps={STEPS}", "eval.every_steps=10", "checkpoint.keep_last=1"),
    ]


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    config = asyncrl.load_config(None, [*settings, f"run.dir={tmp_path_factory.mktemp('run')}"])
    return RunFolder(asyncrl.sft(config))


@pytest.fixture
def sft(settings, tmp_path):
    runs = []

    def start(*overrides, **options):
        runs.append(LiveRun(tmp_path / "run", [*settings, *overrides], verb="sft", **options))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()


def losses_of(folder):
    return {row["version"]: row["loss"] for row in read_jsonl(folder / "evals.jsonl")}


def loss_under(model):
    return pytest.approx(cross_entropy(reference.load(model), HELD_OUT).item(), rel=1e-4)


def test_the_held_out_loss_is_that_of_transformers_and_the_lowest_is_kept(unbroken, task_folder):
    losses = losses_of(unbroken.root)
    assert list(losses) == list(range(0, STEPS + 1, 10))
    assert losses[0] == loss_under(task_folder / "model")
    assert losses[STEPS] == loss_under(unbroken.model)
    best = min(losses, key=losses.get)
    assert 0 < best < STEPS, "ten rows should be overfitted by the end"
    assert checkpoints.saved_steps(unbroken) == [best, STEPS]
    assert sorted(path.name for path in unbroken.logs.iterdir()) == ["learner-0.log", "queue.log"]


def test_a_stopped_run_resumes_to_the_same_weights(unbroken, sft):
    run = sft()
    run.wait_for_step(1)
    run.driver.send_signal(signal.SIGTERM)
    finish(run)
    assert run.status()["state"] == "stopped" and run.status()["step"] < STEPS
    assert f"To go on: asyncrl sft {run.folder}/config.yaml" in run.output
    assert "does not use these settings: " in run.output and "ALARM" not in run.output

    resumed = command("train", run.folder / "config.yaml")  # The folder remembers its mode.
    assert resumed.returncode == 0, resumed.stderr
    assert "Held-out loss: " in resumed.stdout and "warning" not in resumed.stdout
    ours, theirs = (
        reference.weights_of(reference.load(x)) for x in (run.folder / "model", unbroken.model)
    )
    assert reference.largest_difference(ours, theirs) == 0
    assert losses_of(run.folder) == losses_of(unbroken.root)
    assert read_jsonl(run.folder / "ledger.jsonl") == read_jsonl(unbroken.ledger)


def test_the_result_starts_an_rl_run_in_another_folder(unbroken, task, tmp_path):
    after = [*task, f"model.path={unbroken.model}"]
    checked = preflight(asyncrl.load_config(None, [*after, f"run.dir={tmp_path}"]))
    assert checked.source.tokenizer.chat_template == TEMPLATE
    with pytest.raises(asyncrl.ConfigError, match=r"holds a supervised run.* asyncrl sft "):
        asyncrl.train(asyncrl.load_config(None, [*after, f"run.dir={unbroken.root}"]))


def test_the_other_commands_read_its_folder(unbroken, cli, tmp_path):
    assert f"finished at step {STEPS}" in cli("status", unbroken.root)[1]
    assert "model:\n" in cli("samples", unbroken.root)[1]
    sample = json.loads(cli("samples", unbroken.root, "--json", "--limit", 1)[1])
    asked = ROWS[sample["row"]]["messages"][0]["content"]
    assert (sample["prompt"], sample["reward"]) == (f"<user> {asked} <pad> <bot>", None)
    code, out, _ = cli("report", unbroken.root)
    page = unbroken.report.read_text()
    assert code == 0 and "reached a held-out loss of" in page
    assert "<h2>Loss by step</h2>" in page and "<h2>Lag</h2>" not in page
    code, out, _ = cli(
        "fork", unbroken.root, tmp_path / "fork", f"run.steps={STEPS + 9}", "batch.prompts=2"
    )
    assert code == 0 and f"asyncrl sft {tmp_path}/fork/config.yaml" in out
    assert asyncrl.load_config(tmp_path / "fork/config.yaml").is_supervised


@pytest.mark.emulated_gpu
def test_lora_on_the_emulated_gpu(sft, task, task_folder, tmp_path):
    lora = ["run.device=cuda", "lora.rank=4", "run.steps=3"]
    run = finish(sft(*lora, environment=emulated_gpu.environment()))
    assert "bfloat16 on cuda" in run.output and "turned off" not in run.output
    losses = losses_of(run.folder)
    expected = cross_entropy(reference.load(task_folder / "model"), HELD_OUT).item()
    assert losses[3] < losses[0] == pytest.approx(expected, rel=0.02)
    for result in (run.folder / "model", run.folder / "model/adapter"):
        after = [*task, f"model.path={result}", f"run.dir={tmp_path / 'rl'}"]
        assert preflight(asyncrl.load_config(None, after)).resume_step is None


@pytest.mark.extended
def test_two_ranks_take_a_new_rate_and_are_replayed_and_forked(sft, cli, tmp_path):
    run = sft("learner.pipeline_parallel=2", "run.steps=100000", "eval.every_steps=1000")
    run.wait_for_step(2)
    assert "cannot change" in cli("set", run.folder, "staleness.max_lag=3")[2]
    assert cli("set", run.folder, "learner.lr=1e-4")[0] == 0
    run.wait_until(lambda: read_jsonl(run.folder / "metrics.jsonl")[-1]["lr"] == 1e-4)
    assert cli("stop", run.folder)[0] == 0
    step = finish(run).status()["step"]

    again = ["learner.lr=3e-3", "--stop", 2, "--out", tmp_path / "again"]
    assert command("replay", run.folder, *again).returncode == 0
    ours, theirs = (read_jsonl(x / "metrics.jsonl")[:2] for x in (tmp_path / "again", run.folder))
    assert [x["loss"] for x in ours] == pytest.approx([x["loss"] for x in theirs], rel=1e-5)

    assert cli("fork", run.folder, tmp_path / "fork", f"run.steps={step + 2}")[0] == 0
    assert command("sft", tmp_path / "fork/config.yaml").returncode == 0
    assert losses_of(tmp_path / "fork")[step + 2] == loss_under(tmp_path / "fork/model")
