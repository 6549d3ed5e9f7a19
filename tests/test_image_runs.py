"""Whole runs train on prompts with images, and resume and replay with them."""

import shutil

import pyarrow.parquet as pq
import pytest

from tests.conftest import assert_sound, command, finish
from tests.support.audit import read_jsonl, read_samples
from tests.support.images import draw, make_image_task
from tests.support.live_run import LiveRun

pytestmark = pytest.mark.slow
ROWS = 8
ENVIRONMENT = """
async def play(row, generate):
    turn = await generate(generate.prompt, max_tokens=4)
    said = generate.reply("w3 <image> <|image_pad|> w4")
    await generate(generate.prompt + turn.tokens + said, max_tokens=4)
"""


def metrics_of(folder, key):
    return [row.get(key) for row in read_jsonl(folder / "metrics.jsonl")]


def assert_the_learner_saw_what_was_sampled(folder):
    gaps = [gap for gap in metrics_of(folder, "mismatch/gap_at_lag_0") if gap is not None]
    assert gaps and max(gaps) < 1e-4


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """This run was stopped with groups in flight, lost its images, and was resumed."""
    folder = tmp_path_factory.mktemp("images")
    settings = make_image_task(folder, "qwen3_5", ROWS)
    settings += [f"data.eval={folder / 'data.jsonl'}", "data.image_args={max_pixels: 320}"]
    run = LiveRun(folder / "run", [*settings, "run.steps=1000", "eval.every_steps=1000"])
    try:
        run.wait_for_step(2)
        run.driver.terminate()
        run.driver.wait(timeout=120)
        stopped_at = len(metrics_of(run.folder, "step"))
        shutil.rmtree(run.folder / "images")
        run = LiveRun(run.folder, [str(run.folder / "config.yaml"), f"run.steps={stopped_at + 3}"])
        assert f"resumes after step {stopped_at}" in finish(run).output
        return run.folder
    finally:
        run.kill()


def test_a_run_trains_and_evaluates_on_its_images_across_a_resume(resumed):
    assert_sound(resumed, ROWS)
    assert_the_learner_saw_what_was_sampled(resumed)
    evaluated = pq.read_table(resumed / "eval_samples/version-000000.parquet").to_pylist()
    for sample in read_samples(resumed) + evaluated:
        row, images = sample["row"], sample["images"]
        assert len(images) == [1, 1, 2, 0][row % 4]
        assert not images or (resumed / "images" / images[0]["file"]).read_bytes() == draw(row)
    by_row = {sample["row"]: sample for sample in evaluated}
    assert by_row[0]["prompt_tokens"] == by_row[1]["prompt_tokens"]
    assert by_row[0]["tokens"] != by_row[1]["tokens"]  # Only their images differ.
    original = resumed.parent / "model" / "preprocessor_config.json"
    assert (resumed / "model" / original.name).read_bytes() == original.read_bytes()


def test_a_replay_repeats_the_gradients(resumed, tmp_path):
    result = command("replay", resumed, "--stop=4", f"--out={tmp_path}")
    assert result.returncode == 0, result.stderr
    recorded = metrics_of(resumed, "grad_norm")[:4]
    assert min(recorded) > 0
    assert metrics_of(tmp_path, "grad_norm") == pytest.approx(recorded, rel=1e-3)


def test_a_replay_names_an_image_that_is_gone(cli, resumed, tmp_path):
    run = shutil.copytree(resumed, tmp_path / "run", ignore=shutil.ignore_patterns("images"))
    code, _, errors = cli("replay", run)
    assert code == 2 and f"need the image {run / 'images'}" in errors


def test_other_images_or_options_cannot_resume_the_run(cli, resumed):
    config, file = resumed / "config.yaml", resumed.parent / "pictures" / "0.png"
    code, _, errors = cli("check", config, "data.image_args={max_pixels: 321}")
    assert code == 2 and "data.image_args was" in errors
    file.write_bytes(draw(99))
    try:
        code, _, errors = cli("check", config)
    finally:
        file.write_bytes(draw(0))
    assert code == 2 and "other prompts or answers" in errors


@pytest.mark.parametrize("name", ["smolvlm", pytest.param("qwen3_vl", marks=pytest.mark.extended)])
def test_episodes_keep_their_prompts_images(tmp_path, name):
    settings = make_image_task(tmp_path, name, ROWS)
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    settings += [f"env.fn={tmp_path / 'env.py'}:play", "rollout.max_new_tokens=24"]
    run = LiveRun(tmp_path / "run", [*settings, "run.steps=4", "staleness.max_lag=0"])
    try:
        finish(run)
    finally:
        run.kill()
    assert_the_learner_saw_what_was_sampled(run.folder)
    samples = read_samples(run.folder)
    assert {len(x["images"]) for x in samples if x["turns"] == 2} == {0, 1, 2}
