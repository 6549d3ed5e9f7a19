"""These tests give the learner a disk that is slow or full, and checkpoints that are damaged."""

import errno
import os
import shlex
import shutil
from pathlib import Path

import pytest

from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from tests.learner import on_disks
from tests.learner.common import PP2

STORED_RUN = Path(__file__).parents[1] / "stored" / "format-1" / "run"
FILES = ["__0_0.distcp", "__1_0.distcp", ".metadata", "common.pt", "metadata.json"]


def new_run(root):
    """Make a run's folder with the stored run's settings and model files, and no checkpoint."""
    folder = RunFolder(root)
    shutil.copytree(STORED_RUN, root, ignore=shutil.ignore_patterns("step-*"))
    folder.drafts.mkdir(parents=True)
    return folder


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path / "run")


@pytest.fixture(scope="module")
def original(train, tmp_path_factory):
    folder = new_run(tmp_path_factory.mktemp("original") / "run")
    for step in (2, 4):
        draft, _ = train.each(
            on_disks.save_as, STORED_RUN.parent / "model", [PP2], folder.root, step
        )
        draft.rename(checkpoints.path_of(folder, step))
    return folder


@pytest.fixture
def saved(original, tmp_path):
    """This run has checkpoints of steps 2 and 4, each written by two ranks."""
    return RunFolder(shutil.copytree(original.root, tmp_path / "a run"))


def zero(file):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(min(4096, file.stat().st_size // 2)))


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("damage", [zero, truncate])
@pytest.mark.parametrize(
    ("step", "start"),
    [(4, {"attempt": 1, "resume_step": 4}), (2, {"resume_step": 4, "unscored": [0, 2]})],
    ids=["restart", "unscored"],
)
def test_every_rank_refuses_a_damaged_checkpoint(train, saved, step, start, damage):
    arguments = (on_disks.refusal_to_start, STORED_RUN.parent / "model", [PP2], saved.root, start)
    assert train.each(*arguments) == [None, None]
    damage(checkpoints.path_of(saved, step) / "learner/__1_0.distcp")
    named = f"step-{step:06d} is damaged: learner/__1_0.distcp"
    assert [named in str(refusal) for refusal in train.each(*arguments)] == [True, True]


@pytest.fixture
def export(cli, monkeypatch):
    """This runs `asyncrl export` up to where it would load, which would patch this torch."""
    monkeypatch.setattr("asyncrl.learner.main.export_checkpoint", lambda *_: None)
    return lambda folder, *options: cli("export", folder.root, *options)


@pytest.mark.parametrize("damage", [zero, truncate, Path.unlink])
@pytest.mark.parametrize("name", FILES)
def test_export_names_a_damaged_file(export, saved, name, damage):
    damage(checkpoints.path_of(saved, 4) / "learner" / name)
    code, _, error = export(saved)
    assert (code, f"is damaged: learner/{name} " in error) == (2, True)


@pytest.mark.parametrize("content", [b"", b"{}", b'{".metadata": 1}', b'{"\xff": {}}'])
def test_a_damaged_manifest_is_damage(export, saved, content):
    (checkpoints.path_of(saved, 4) / "learner/checksums.json").write_bytes(content)
    assert "is damaged: learner/checksums.json cannot be read" in export(saved)[2]


def test_the_advice_leads_to_the_checkpoint_before(export, saved):
    (saved.checkpoints / "damaged-step-000004").mkdir()  # from an earlier mishap
    for step, outcome in [(4, "resume from step 2."), (2, "no checkpoint before it")]:
        assert f"Step {step} is in" in export(saved)[1]
        zero(checkpoints.path_of(saved, step) / "learner/__0_0.distcp")
        *_, command, last_line = export(saved)[2].splitlines()
        program, source, target = shlex.split(command)
        assert (program, Path(target).exists(), outcome in last_line) == ("mv", False, True)
        Path(source).rename(target)
    assert checkpoints.saved_steps(saved) == []


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize("name", FILES[:-1])
def test_a_checkpoint_without_checksums_must_still_be_whole(export, tmp_path, name, damage):
    folder = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    assert export(folder)[0] == 0
    damage(checkpoints.path_of(folder, 3) / "learner" / name)
    code, _, error = export(folder)
    assert (code, f"is damaged: learner/{name} " in error) == (2, True)


def test_a_stop_at_a_saved_step_keeps_the_checksums(saved):
    manifest = checkpoints.path_of(saved, 4) / "learner/checksums.json"
    before, draft = manifest.read_bytes(), checkpoints.draft_of(saved, 4)
    draft.mkdir(parents=True, exist_ok=True)
    (draft / checkpoints.QUEUE).write_bytes(b"newer")
    checkpoints.commit(saved, 4)
    assert manifest.read_bytes() == before


def test_bytes_being_written_are_progress(train, models, run):
    first, second = train.each(
        on_disks.progress_for_each_file, models["qwen3"], [PP2, "lora.rank=2"], run.root
    )
    counts = first | second
    assert len(counts) == 5, "two ranks' parts of the checkpoint and the model, and the adapter"
    assert [name for name, count in counts.items() if count == 0] == []


def test_a_model_is_written_on_the_disk_that_its_link_leads_to(train, models, run, tmp_path):
    left_over = tmp_path / "elsewhere/.writing/model-0007-000.safetensors"
    left_over.parent.mkdir(parents=True)
    left_over.touch()
    run.model.symlink_to(tmp_path / "elsewhere")
    train.each(on_disks.progress_for_each_file, models["qwen3"], [PP2], run.root)
    assert len(list(run.model.glob("*.safetensors"))) == 2
    assert (run.model.is_symlink(), left_over.parent.exists()) == (True, False)


def test_a_large_write_is_reported_and_synced_in_pieces(tmp_path, monkeypatch):
    from asyncrl.learner import disk

    file, reported, synced = tmp_path / "file", [], []
    monkeypatch.setattr(disk, "SYNC_BYTES", 2**23)
    monkeypatch.setattr("os.fsync", lambda _: synced.append(file.stat().st_size / 2**20))
    disk.write_file(file, bytes(18 * 2**20), lambda: reported.append(file.stat().st_size / 2**20))
    assert (sorted(set(reported)), synced) == ([4, 8, 12, 16, 18], [8, 16, 18])


@pytest.mark.slow
def test_ranks_wait_for_a_slow_disk_beyond_their_timeout(train, models, run):
    errors = train.each(on_disks.finishes_with_one_slow_rank, models["qwen3"], [PP2], run.root, 0.5)
    assert errors == [None, None]
    assert len(list(run.model.glob("*.safetensors"))) == 2


@pytest.mark.parametrize("writes_that_fit", [0, 3])
def test_a_full_disk_is_reported_as_such(train, models, run, writes_that_fit):
    arguments = (models["qwen3"], [PP2], run.root, writes_that_fit)
    assert train.each(on_disks.errno_of_a_full_disk, *arguments) == [errno.ENOSPC] * 2
