"""Whole runs train today's models, with a real SGLang server that is never behind the learner."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.conftest import ROWS, assert_sound, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.images import make_image_task, make_vision_model
from tests.support.todays_models import make_todays_model

pytestmark = pytest.mark.slow

IN_STEP = ["rollout.engine=sglang", "staleness.max_lag=0", "run.steps=4", "learner.lr=1e-2"]
REPLAY, COLLECTIVE = "learner.replay_routing=true", "weights.transport=collective"


def case(name, *settings, in_ci=False):
    return pytest.param(name, settings, id=name, marks=[] if in_ci else pytest.mark.extended)


def assert_the_server_followed(folder):
    assert_sound(folder)
    rows = read_jsonl(folder / "metrics.jsonl")
    assert len(rows) == 4 and all(row["grad_norm"] > 0.01 for row in rows)
    assert max(row["mismatch/abs_logprob_gap"] for row in rows) < 1e-4
    # A server that had kept its first weights would be far off by now.
    first = next(sample for sample in read_samples(folder) if not sample.get("images"))
    has_vision = "vision_config" in (folder / "model" / "config.json").read_text()
    load = AutoModelForImageTextToText.from_pretrained if has_vision else reference.load
    trained = load(folder / "model")
    moved = reference.logprobs_of(trained, first["prompt_tokens"], first["tokens"])
    assert (moved - torch.tensor(first["logprobs"])).abs().mean() > 0.05


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        case("qwen3_5_moe", REPLAY, in_ci=True),
        case("moonlight", COLLECTIVE, in_ci=True),
        case("glm4_moe", REPLAY, in_ci=True),
        case("deepseek_v3", REPLAY, COLLECTIVE, "learner.pipeline_parallel=2"),
        case("qwen3_5_text", "rollout.tensor_parallel=2", "weights.cache=keep"),
        case("qwen3_5_moe_text", COLLECTIVE),
    ],
)
def test_sglang_follows_megatrons_layers(start, sglang_python, tmp_path, name, settings):
    make = make_vision_model if name == "qwen3_5_moe" else make_todays_model
    model = f"model.path={make(tmp_path / 'model', name)}"
    run = finish(start(*IN_STEP, model, "learner.layers=megatron", *settings))
    assert_the_server_followed(run.folder)
    # The keys that only SGLang needs stay out of the export.
    exported = (run.folder / "model" / "config.json").read_text()
    assert "moe_layer_freq" not in exported and "full_attention_interval" not in exported


@pytest.mark.parametrize(
    ("name", "settings"),
    [case("qwen3_5", in_ci=True), case("qwen3_vl", COLLECTIVE), case("qwen3_vl_moe")],
)
def test_sglang_follows_a_learner_on_images_and_text(
    start, sglang_python, tmp_path, name, settings
):
    run = finish(start(*make_image_task(tmp_path / "task", name, ROWS), *IN_STEP, *settings))
    assert_the_server_followed(run.folder)
    assert {len(sample["images"]) for sample in read_samples(run.folder)} == {0, 1, 2}


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_a_server_in_bfloat16_stays_close(start, sglang_python, tmp_path, name):
    """The pixels are cast too, and a broadcast has float32 tensors among the others."""
    if name == "qwen3_5":
        task = make_image_task(tmp_path / "task", name, ROWS)
    else:
        task = [f"model.path={make_todays_model(tmp_path / 'model', name)}", REPLAY]
    run = finish(start(*task, *IN_STEP, COLLECTIVE, "rollout.dtype=bfloat16"))
    gaps = [row["mismatch/abs_logprob_gap"] for row in read_jsonl(run.folder / "metrics.jsonl")]
    assert min(gaps) > 1e-4 and max(gaps) < 0.05
