"""A folder that format 1 wrote. It must open in every release, so it is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import asyncrl
from asyncrl import ConfigError, load_config
from asyncrl.launch.preflight import preflight
from tests.conftest import assert_sound
from tests.support import reference
from tests.support.audit import read_samples

STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run at PP2 that was stopped mid-response, beside its model, data and reward."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # Checking Megatron's options takes seconds, so only the test that trains keeps them.
    return lambda *overrides: load_config(
        "run/config.yaml", ["learner.megatron_args={}", *overrides]
    )


@pytest.mark.slow
def test_it_resumes_whole(stored):
    step = preflight(stored()).resume_step
    before = read_samples(Path("run"))
    changes = [f"run.steps={step + 4}", "learner.pipeline_parallel=1"]
    folder = asyncrl.train(load_config("run/config.yaml", changes))
    assert_sound(folder)
    samples = read_samples(folder)
    assert samples[: len(before)] == before
    unbroken, _ = reference.replay("model", samples, eps=1e-5)
    final = reference.load(folder / "model")
    assert (
        reference.largest_difference(final.named_parameters(), unbroken.named_parameters()) < 1e-5
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.prompts=3", "batch.prompts was 2 and is now 3"),
        ("batch.samples_per_prompt=2", "batch.samples_per_prompt was 4"),
        ("run.seed=1", "run.seed was 0"),
        ("run.steps=1", "it has taken on prompts for"),
        ("data.max_prompt_tokens=6", "other prompts or answers"),
        ("model.overrides.rope_theta=5", "another shape"),
    ],
)
def test_what_cannot_change_is_named(stored, override, message):
    with pytest.raises(ConfigError, match=message):
        preflight(stored(override))


@pytest.mark.parametrize("part", ["queue.msgpack", "learner/.metadata"])
def test_a_damaged_checkpoint_never_means_starting_over(stored, part):
    (max(Path("run/checkpoints").iterdir()) / part).unlink()
    with pytest.raises(ConfigError, match="is damaged"):
        preflight(stored())


def test_a_newer_format_is_refused(stored):
    Path("run/run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ConfigError, match="has format 2"):
        preflight(stored())
