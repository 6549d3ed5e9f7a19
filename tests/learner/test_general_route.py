"""These tests compare `learner.layers=transformers` with plain transformers and AdamW."""

import copy
import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from asyncrl.config.schema import ModelSettings
from asyncrl.models.general.family import attention_of
from asyncrl.models.source import open_architecture, open_source, save_model_files
from tests.learner import general
from tests.learner.common import (
    DISTRIBUTED_OPTIMIZER,
    DP2,
    as_samples,
    follow_with_peft,
    make_step,
)
from tests.learner.general import GENERAL, ON_THE_TREE, assert_trains_alike, in_files, load
from tests.support import reference

pytestmark = pytest.mark.slow

RECOMPUTE = "learner.megatron_args.recompute_granularity=full"
LORA = "lora={rank: 4, alpha: 64}"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return general.maker_of_models(tmp_path_factory)


@pytest.mark.parametrize("shares", ["true", "false"])
@pytest.mark.parametrize("name", ON_THE_TREE)
def test_matches_transformers_on_a_pack(train, folders, name, shares):
    folder, steps = folders(name), [make_step(1), make_step(2)[:1]]
    assert (
        attention_of(open_architecture(ModelSettings(path=str(folder)), "transformers"))
        == "asyncrl"
    )
    results = train(folder, [GENERAL, f"learner.share_prefixes={shares}"], steps)
    assert_trains_alike(load(folder), steps, results)
    unshared = sum(
        len(x["prompt_tokens"]) + len(x["tokens"]) - 1
        for x in as_samples(steps[0]).values()
        if x["advantage"]
    )
    assert (results[0]["result"][1]["tokens/packed"] < unshared) == (shares == "true")


def test_a_model_whose_state_would_leak_through_a_pack_takes_the_plain_path(train, folders):
    source = open_source(ModelSettings(path=str(folders("lfm2"))))
    assert attention_of(source.architecture) != "asyncrl"
    assert "a pass of its own" in source.notes[1]
    steps = [make_step(1), make_step(2)[:1]]
    results = train(folders("lfm2"), ["learner.share_prefixes=false", RECOMPUTE], steps)
    assert_trains_alike(load(folders("lfm2")), steps, results)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "gemma2"])
def test_a_sharded_optimizer_recomputes_and_resumes_on_fewer_ranks(train, folders, tmp_path, name):
    # In the last round one rank has no response at all.
    steps = [[*make_step(1), general.only_one_response(make_step(3))], make_step(2)[:1]]
    settings = [GENERAL, DISTRIBUTED_OPTIMIZER]
    results = train(folders(name), [*settings, DP2, RECOMPUTE], steps[:1], save=tmp_path)
    results += train(folders(name), settings, steps[1:], load=tmp_path)
    assert_trains_alike(load(folders(name)), steps, results)


@pytest.mark.parametrize("name", [*ON_THE_TREE, "qwen3_vl_moe", "smolvlm"])
def test_an_untrained_export_is_the_input(train, folders, tmp_path, name):
    save_model_files(open_source(ModelSettings(path=str(folders(name)))), tmp_path / "model_files")
    train(folders(name), [GENERAL], [], export=tmp_path / "model")
    (file,) = tmp_path.glob("model/*.safetensors")
    exported, given = load_file(file), load_file(folders(name) / "model.safetensors")
    assert exported.keys() == given.keys()
    assert all(exported[x].numpy().tobytes() == given[x].numpy().tobytes() for x in given)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.A_log"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.norm.weight"),
    ],
)
def test_float32_tensors_are_not_rounded_in_bfloat16(train, folders, tmp_path, model, name):
    folder = folders(model)
    save_model_files(open_source(ModelSettings(path=str(folder))), tmp_path / "model_files")
    train(
        folder,
        [GENERAL, "learner.dtype=bfloat16", "learner.lr=0"],
        [make_step(1)[:1]],
        export=tmp_path / "model",
    )
    exported = load_file(*tmp_path.glob("model/*.safetensors"))
    assert torch.equal(exported[name], load_file(folder / "model.safetensors")[name])
    assert exported["lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["gemma3", "qwen3_next", "smolvlm"])
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_lora_trains_and_exports_as_peft_does(train, folders, tmp_path, name):
    folder, steps = folders(name), [make_step(1), make_step(2)[:1]]
    save_model_files(open_source(ModelSettings(path=str(folder))), tmp_path / "model_files")
    train(folder, [LORA], [], export=tmp_path / "start")
    results = train(folder, [LORA, DP2, RECOMPUTE], steps, export=tmp_path / "end")

    def adapted(stage):
        return PeftModel.from_pretrained(
            load(folder), tmp_path / stage / "adapter", is_trainable=True
        ).eval()

    def merged(model):
        plain = copy.deepcopy(model).merge_and_unload()
        return in_files(plain, plain.named_parameters())

    model = adapted("start")
    for ours in follow_with_peft(model, steps, results):
        assert reference.largest_difference(ours["weights"], merged(model)) < 5e-5
    assert reference.largest_difference(merged(adapted("end")), merged(model)) < 5e-5
    assert reference.largest_difference(merged(adapted("start")), merged(model)) > 1e-2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", []),
        ("qwen3_vl", ["learner.share_prefixes=false", "learner.freeze_vision=true"]),
        ("qwen3_5", [RECOMPUTE]),
        ("qwen2_5_vl", []),
        ("qwen3_vl_moe", []),
        ("qwen3_5_moe", []),
        ("smolvlm", [DP2, RECOMPUTE]),
    ],
)
def test_prompts_with_images_match_transformers(train, folders, tmp_path, name, settings):
    groups, model = general.with_images(folders(name), tmp_path)
    is_frozen = "learner.freeze_vision=true" in settings
    model.get_encoder(modality="image").requires_grad_(not is_frozen)
    settings = [GENERAL, "learner.micro_batch_tokens=400", *settings]
    results = train(folders(name), settings, [[groups]], images=tmp_path)
    assert_trains_alike(model, [[groups]], results)
    given = load_file(folders(name) / "model.safetensors")
    moved = [x for x in given if "vis" in x and not torch.equal(given[x], results[0]["weights"][x])]
    assert bool(moved) != is_frozen


def test_the_same_text_with_another_image_shares_only_what_precedes_it(train, folders, tmp_path):
    groups = general.with_images(folders("qwen3_vl"), tmp_path)[0][:2]
    first, second = (group.prompt for group in groups)
    assert first.tokens == second.tokens and first.images != second.images
    groups[1].trajectories = groups[0].trajectories[:1]
    groups[0].trajectories = copy.deepcopy(groups[1].trajectories)
    (result,) = train(
        folders("qwen3_vl"),
        [GENERAL, "learner.micro_batch_tokens=400"],
        [[groups]],
        images=tmp_path,
    )
    length = len(first.tokens) + len(groups[0].trajectories[0].tokens) - 1
    placeholder = json.loads((folders("qwen3_vl") / "config.json").read_text())["image_token_id"]
    assert result["result"][1]["tokens/packed"] == 2 * length - first.tokens.index(placeholder)
    assert (result["logprobs"][0, 0] - result["logprobs"][1, 0]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("name", "dtype"), [("gemma3", "float32"), ("gemma3", "bfloat16"), ("deepseek_v3", "float32")]
)
def test_the_check_at_the_start_refuses_layers_that_differ(train, folders, tmp_path, name, dtype):
    folder, layout = folders(name), ["learner.pipeline_parallel=2"] * (name == "deepseek_v3")
    layout.append(f"learner.dtype={dtype}")
    general.write_parity_case(folder, train.config_of(folder, layout), tmp_path / "case")
    assert max(train.each(general.check_at_start, folder, layout, tmp_path / "case")) < (
        1e-5 if dtype == "float32" else 0.1
    )
    refusals = train.each(general.check_with_flat_positions, folder, layout, tmp_path / "case")
    assert all("The learner refuses the model" in refusal for (refusal,) in refusals)
