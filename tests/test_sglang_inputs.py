"""These tests check what reaches an SGLang server, and what is refused first. None starts one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from asyncrl import ConfigError, load_config
from asyncrl.models.images import ImageReader, image_path
from asyncrl.rollout.engines.interface import Request
from asyncrl.rollout.engines.sglang.image_files import ImageFiles
from asyncrl.rollout.engines.sglang.model_options import (
    check_model,
    check_takes_images,
    model_options,
)
from asyncrl.rollout.engines.sglang.options import check_sglang
from asyncrl.trajectory import Image
from tests.support.images import draw, make_image_task, make_vision_model
from tests.support.todays_models import make_todays_model

SGLANG = "rollout.engine=sglang"
LINEAR, FULL = "linear_attention", "full_attention"


@pytest.mark.slow
def test_an_image_is_written_once_and_stays_while_a_request_needs_it(tmp_path):
    reader = ImageReader(make_vision_model(tmp_path / "model", "qwen3_vl"), tmp_path)
    files = ImageFiles(reader, tmp_path / "written", "bfloat16")

    def describe(number, *keys):
        for key in keys:
            image_path(tmp_path, key).write_bytes(draw(key))
        context = [3, *[66] * 6] * len(keys) + [4, 66]  # The model sampled the last placeholder.
        request = Request(number, context, 1, 1.0, images=tuple(Image(key, 6) for key in keys))
        return [json.loads(entry) for entry in files.describe(request, 66)]

    def written():
        return {int(path.name, 16) for path in (tmp_path / "written").iterdir()}

    first, second = describe(0, 1, 2)
    assert [(x["start"], x["tokens"]) for x in (first, second)] == [(1, 6), (8, 6)]
    assert describe(1, 1) == [first]
    assert reader.tensors_of.cache_info()[:2] == (0, 2)  # These are its hits and its misses.
    pixels = reader.tensors_of(2)["pixel_values"].bfloat16()
    assert torch.equal(load_file(second["path"])["pixel_values"], pixels)
    files.release(0)
    describe(2, 3)
    assert written() == {1, 3}


@pytest.mark.slow
def test_a_model_that_sglang_lacks_is_refused(cli, tmp_path, sglang_python):
    settings = [*make_image_task(tmp_path, "smolvlm"), SGLANG]
    code, _, errors = cli("check", *settings)
    assert code == 2 and "no implementation of Idefics3" in errors and "=embedded" in errors
    with pytest.raises(ConfigError, match=r"cannot give to a gemma3 model.*=embedded"):
        check_takes_images("gemma3")


@pytest.mark.slow
def test_attention_sinks_are_refused_on_a_cpu(cli, task, tmp_path, sglang_python):
    model = make_todays_model(tmp_path / "model", "gpt_oss")
    code, _, errors = cli("check", *task, f"model.path={model}", SGLANG)
    assert code == 2 and "no sinks" in errors and "=embedded" in errors


def test_options_of_sglangs_own_image_processor_are_refused():
    config = load_config(None, [SGLANG, "rollout.sglang_args.mm_process_config={image: {}}"])
    with pytest.raises(ConfigError, match=r"use data\.image_args"):
        check_sglang(config)


def test_transposed_experts_are_refused():
    with pytest.raises(ConfigError, match=r"transposed.*=embedded"):
        check_model(
            load_config(None, []),
            {"model_type": "qwen3_vl_moe", "hidden_size": 32, "moe_intermediate_size": 16},
            None,
        )


def test_a_hybrid_needs_full_attention_at_even_intervals():
    on_gpus = load_config(None, ["run.device=cuda"])
    even = {"model_type": "qwen3_5_text", "layer_types": [LINEAR, LINEAR, FULL, LINEAR]}
    check_model(on_gpus, even, None)
    assert model_options(on_gpus, even) == {
        "json_model_override_args": {"full_attention_interval": 3}
    }
    with pytest.raises(ConfigError, match=r"layer_types.*=embedded"):
        check_model(on_gpus, even | {"layer_types": [LINEAR, FULL, FULL]}, None)
