"""`asyncrl fork` begins a new run at a checkpoint. The first parent is the stored format-1 run."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import asyncrl
from asyncrl import ConfigError, load_config
from asyncrl.commands import fork as forking
from asyncrl.commands.report.examples import examples_of
from asyncrl.commands.report.progress import read_progress
from asyncrl.commands.report.reading import read_run
from asyncrl.launch.preflight import preflight
from asyncrl.queue.resume import read_state
from asyncrl.queue.scheduler import Limits, Scheduler, SchedulerState
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.run import lay_out
from tests.conftest import assert_sound, command
from tests.support import reference
from tests.support.audit import audit, read_jsonl, read_samples
from tests.support.folders import make_adapter
from tests.support.images import make_image_task
from tests.test_stored_runs import STORED

SMALLER = ["learner.pipeline_parallel=1", "rollout.max_new_tokens=12"]
CHECKPOINT = Path("checkpoints/step-000003")


@pytest.fixture
def fork(cli, tmp_path):
    """Fork a copy of the stored run into `new`. Checking Megatron's options would take seconds."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return lambda *words: cli("fork", "run", "new", "learner.megatron_args={}", *words)


def content_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows_of(ledger):
    return [(entry["epoch"], entry["row"]) for entry in ledger]


@pytest.mark.slow
def test_forks_go_on_from_their_parents_weights_optimizer_and_data(fork, cli):
    before, samples = content_of("run"), read_samples(Path("run"))
    trained = rows_of(read_jsonl(Path("run/ledger.jsonl")))
    changes = ["batch.prompts=5", "staleness.max_lag=0", "run.steps=6", "data.eval=data.jsonl"]
    code, output, errors = cli("fork", "run", "a", *SMALLER, *changes, "eval.every_steps=3")
    assert code == 0, errors
    assert output.endswith(f"asyncrl train {Path('a/config.yaml').absolute()}\n")
    assert content_of("run") == before
    shutil.rmtree("run")
    first = asyncrl.train("a/config.yaml")

    # The parent's groups in flight were sampled anew, so the two runs together miss no row.
    assert not any(count for name, count in audit(first, 0).items() if name != "rows lost")
    rows = len(read_jsonl(Path("data.jsonl")))
    trained += rows_of(read_jsonl(first / "ledger.jsonl"))
    whole_epochs = {divmod(place, rows) for place in range(len(trained) // rows * rows)}
    assert len(set(trained)) == len(trained) == 21 and whole_epochs <= set(trained)
    assert [row["version"] for row in read_jsonl(first / "evals.jsonl")] == [3, 6]
    assert checkpoints.saved_steps(RunFolder(first)) == [3, 6]

    reported = read_run(read_progress(RunFolder(first)), "a")
    assert len(reported.trained_lengths) == 3 * 5 * 4
    assert {example.step for example in examples_of(reported)} == {6}
    assert cli("report", first)[0] == 0 and "6 of 6 steps" in (first / "report.html").read_text()

    Path("other.jsonl").write_text("".join(f'{{"prompt": "w{n} w9"}}\n' for n in range(20, 27)))
    changes = ["data.train=other.jsonl", "batch={prompts: 3, samples_per_prompt: 6}", "run.seed=1"]
    changes += ["run.steps=7", "eval.every_steps=0"]
    code, output, errors = cli("fork", "a", "b", *changes)
    assert code == 0 and "the start of its data" in output, errors
    second = asyncrl.train("b/config.yaml")
    assert_sound(second, rows=7)
    assert {x["source"] for x in read_samples(second)} == {str(Path("other.jsonl").absolute())}
    assert RunFolder(second).origin()["run"] == str(first.resolve())

    def distance_to(model):
        final = reference.load(second / "model")
        return reference.largest_difference(final.named_parameters(), model.named_parameters())

    samples += read_samples(first) + read_samples(second)
    assert distance_to(reference.replay("model", samples, eps=1e-5)[0]) < 1e-5
    with_new_optimizer, _ = reference.replay(first / "model", read_samples(second), eps=1e-5)
    assert distance_to(with_new_optimizer) > 1e-4


@pytest.mark.extended
def test_a_fork_is_exported_resumed_and_replayed_like_any_run(fork, cli):
    assert cli("fork", "run", "new", *SMALLER, "batch.prompts=3", "run.steps=4")[0] == 0
    samples = read_samples(Path("run"))
    shutil.rmtree("run")
    assert command("export", "new", "exported").returncode == 0
    asyncrl.train("new/config.yaml")
    Path("new").rename("moved")
    folder = asyncrl.train(load_config("moved/config.yaml", ["run.steps=6"]))
    assert not any(count for name, count in audit(folder, 0).items() if name != "rows lost")
    result = command("replay", "moved", "--out=replayed")
    assert result.returncode == 0, result.stderr
    for found, expected in [
        ("exported", reference.replay("model", samples, eps=1e-5)[0]),
        ("replayed/model", reference.load("moved/model")),
    ]:
        weights = reference.load(found).named_parameters()
        assert reference.largest_difference(weights, expected.named_parameters()) < 1e-5


@pytest.mark.parametrize("prompts", [2, 512])
def test_a_forks_admissions_count_from_its_first_step(prompts):
    def admitted(steps, max_lag):
        limits = Limits(steps, prompts, samples=1, max_lag=max_lag, max_running=10_000)
        scheduler = Scheduler(limits, SchedulerState(step=101, first_step=101))
        scheduler.replica_serves("replica", 100)
        return len(scheduler.dispatch()) / prompts

    assert [admitted(200, 0), admitted(200, 2), admitted(102, 5), admitted(100, 5)] == [1, 3, 2, 0]


@pytest.mark.slow
def test_a_fork_takes_the_settings_and_the_weights_but_no_record(fork, cli):
    Path("run/wandb").mkdir()
    for name in ("wandb/id", "slurm.json", "changes.jsonl", CHECKPOINT / "learner/notes.txt"):
        (Path("run") / name).write_text("")
    shutil.copytree("run" / CHECKPOINT, "run/checkpoints/step-000009")
    assert fork("--step=3", "data.eval=data.jsonl", "learner.lr=0.5")[0] == 0
    new = RunFolder(Path("new"))
    assert sorted(os.listdir("new")) == ["checkpoints", "config.yaml", "model_files", "run.json"]
    assert not list(new.root.rglob("notes.txt"))
    assert ("new" / CHECKPOINT / "learner/.metadata").stat().st_nlink == 2
    state = read_state(new, 3)
    assert (state.groups, state.scheduler.admitted, state.live.lr) == ([], 0, 0.5)
    assert cli("status", "new")[1].startswith("stopped at step 3")
    assert str(new.root.absolute()) in cli("slurm", "new/config.yaml")[1]

    checked = preflight(load_config(new.config))
    assert checked.resume_step == 3 and checked.config.eval.every_steps > 0
    assert "model.adapter" not in checked.identity  # It keeps the first release's rules.
    assert checkpoints.unscored_versions(new, checked.config, 3) == []
    with pytest.raises(ConfigError, match="it has taken on prompts for 3 steps"):
        preflight(load_config(new.config, ["run.steps=2"]))
    shutil.rmtree(new.checkpoints)
    with pytest.raises(ConfigError, match="holds a fork whose checkpoints are gone"):
        preflight(load_config(new.config))


@pytest.mark.slow
def test_a_fork_on_another_disk_gets_copies_of_what_its_parent_holds(fork, monkeypatch):
    from datasets import Dataset

    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    Path("run/checkpoints").rename("scratch")
    Path("run/checkpoints").symlink_to(Path("scratch").absolute())
    Dataset.from_list(read_jsonl(Path("data.jsonl"))).save_to_disk("run/datasets/train-a-b")
    make_adapter("model", "run/first_adapter")
    shutil.copy("reward.py", "run")
    monkeypatch.setattr("os.link", refuse)
    data = "data.train=[{name: a/b, path: run/datasets/train-a-b}]"
    code, _, errors = fork(data, "reward.fn=run/reward.py:compute_score", "run.steps=3")
    assert code == 0, errors
    assert "reward.fn names something inside" in errors and "data.train names" not in errors
    assert "run.steps is 3, which the checkpoint has reached" in errors
    for parent in ("run", "scratch"):
        shutil.rmtree(parent)
    config = load_config("new/config.yaml", ["reward.fn=reward.py:compute_score"])
    assert preflight(config).resume_step == 3
    assert Path("new/first_adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--step=2", "no checkpoint of step 2. It has: 3."),
        ("run.steps=2", "its first step is 4"),
        ("run.dir=other", "run.dir cannot be set"),
        ("data.train=absent.jsonl", "there is no file absent.jsonl"),
        ("lora.rank=2", "lora.rank was 0 and is now 2, and the checkpoint depends on that"),
        ("model.overrides.rope_theta=5", "a model of another shape"),
    ],
)
def test_what_cannot_be_forked_is_named(fork, word, message):
    code, _, errors = fork(word)
    assert code == 2 and message in errors
    assert not list(Path().glob("*new*"))


@pytest.mark.slow
def test_images_are_refused_if_the_optimizer_has_no_state_for_the_vision_tower(cli, tmp_path):
    Path("text.jsonl").write_text('{"prompt": "w1"}\n')
    settings = [*make_image_task(tmp_path, "qwen3_vl"), "data.train=text.jsonl", "run.dir=run"]
    Path("run").mkdir()
    lay_out(preflight(load_config(None, settings)))
    shutil.copytree(STORED / "run" / CHECKPOINT, "run" / CHECKPOINT)  # No learner will load it.
    code, _, errors = cli("fork", "run", "new", "data.train=data.jsonl")
    assert code == 2 and "no state for the vision tower" in errors
    assert cli("fork", "run", "new", "data.eval=data.jsonl")[0] == 0


def test_an_existing_folder_is_refused(fork):
    Path("new").mkdir()
    code, _, errors = fork()
    assert code == 2 and "exists already" in errors


@pytest.mark.slow
def test_a_checkpoint_that_is_damaged_or_pruned_meanwhile_leaves_no_folder(fork, monkeypatch):
    os.truncate("run" / CHECKPOINT / "learner/__1_0.distcp", 100)
    code, _, errors = fork()
    assert code == 2 and f"{Path('run').absolute() / CHECKPOINT} is damaged" in errors

    def prune_after(parent, step):
        state = read_state(parent, step)
        checkpoints.delete(parent, step)
        return state

    monkeypatch.setattr(forking, "read_state", prune_after)
    code, _, errors = fork()
    assert code == 1 and "deleted its checkpoint of step 3" in errors
    assert not list(Path().glob("*new*"))
