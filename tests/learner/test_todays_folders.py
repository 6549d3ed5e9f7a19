"""Qwen3.5, DeepSeek-V3 and GLM-4.5 are read as they are published, and their costs are known."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncrl import ConfigError, load_config
from asyncrl.commands.plan.costs import GPUS, estimate_costs
from asyncrl.config.schema import ModelSettings
from asyncrl.launch.preflight.memory import estimate_memory
from asyncrl.launch.preflight.resolve import resolve_device
from asyncrl.learner.check import check_learner
from asyncrl.models.architecture import (
    cache_bytes_per_token,
    state_bytes_per_sequence,
    tensor_shapes,
)
from asyncrl.models.flops import flops_of
from asyncrl.models.folder import FOR_EXPORT
from asyncrl.models.source import check_weights, open_architecture, open_source, save_model_files
from asyncrl.models.tensors import read_model
from tests.learner.common import CP2, TP2
from tests.learner.todays import CHANGES, load
from tests.support import reference

pytestmark = pytest.mark.slow


def architecture_in(folder, **overrides):
    return open_architecture(ModelSettings(path=str(folder), overrides=overrides), "megatron")


def opened(source, folder, tensors, change_config=lambda config: None):
    """Open a copy of a model that has these tensors, and whose config the function changes."""
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    change_config(config)
    (folder / "config.json").write_text(json.dumps(config))
    settings = ModelSettings(path=str(folder))
    return check_weights(settings, open_source(settings, layers="megatron"))


def exported_config(source, folder):
    save_model_files(source, folder)
    return json.loads((folder / FOR_EXPORT / "config.json").read_text())


@pytest.mark.parametrize("name", CHANGES)
def test_the_family_names_every_tensor_of_the_files(todays, name):
    stored, model = load_file(todays(name) / "model.safetensors"), architecture_in(todays(name))
    assert tensor_shapes(model) == {key: tuple(x.shape) for key, x in stored.items()}
    assert (model.image_token is not None) == (name in ("qwen3_5", "qwen3_5_moe"))


def test_qwen3_5_comes_with_fused_experts_and_a_draft_layer(todays, tmp_path):
    folder = todays("qwen3_5_moe")
    published = load(folder).state_dict() | {"mtp.fc.weight": torch.ones(32, 64)}
    published["mtp.layers.0.mlp.experts.gate_up_proj"] = torch.ones(4, 32, 32)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in published
    source = opened(
        folder,
        tmp_path / "model",
        published,
        lambda config: config["text_config"].update(mtp_num_hidden_layers=1, mlp_only_layers=[]),
    )
    (warning,) = source.warnings
    assert "consists of mtp.fc.weight, mtp.layers.0.mlp.experts.gate_up_proj." in warning
    found = read_model(source.weights, source.architecture)
    assert reference.largest_difference(found, load_file(folder / "model.safetensors")) == 0
    assert exported_config(source, tmp_path / "files")["text_config"]["mtp_num_hidden_layers"] == 0


def test_a_text_model_may_keep_the_prefix_of_the_whole(todays, tmp_path):
    given = load_file(todays("qwen3_5_text") / "model.safetensors")
    renamed = {key.replace("model.", "model.language_model."): x for key, x in given.items()}
    source = opened(todays("qwen3_5_text"), tmp_path / "model", renamed)
    assert reference.largest_difference(read_model(source.weights, source.architecture), given) == 0


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_only_a_draft_layer_may_follow_the_last_layer(todays, tmp_path, name):
    def as_published(config):
        config.pop("num_mtp_layers", None)
        config.update(num_nextn_predict_layers=1, auto_map={"AutoConfig": "absent.Config"})

    tensors = load_file(todays(name) / "model.safetensors")
    tensors["model.layers.4.input_layernorm.weight"] = torch.ones(32)
    with pytest.raises(ConfigError, match=r"no place for model\.layers\.4\.input_layernorm"):
        opened(todays(name), tmp_path / "plain", tensors)
    tensors["model.layers.4.eh_proj.weight"] = torch.ones(32, 64)
    source = opened(todays(name), tmp_path / "draft", tensors, as_published)
    (warning,) = source.warnings
    assert "model.layers.4.eh_proj.weight, model.layers.4.input_layernorm.weight" in warning
    config = exported_config(source, tmp_path / "files")
    assert (config["num_nextn_predict_layers"], "auto_map" in config) == (0, False)


def test_the_published_deepseek_v3_has_its_size_and_its_cache(tmp_path):
    """The defaults of transformers are this model's shape, and the rope is spelled as published."""
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
    config = {"model_type": "deepseek_v3", "rope_theta": 10000, "rope_scaling": yarn}
    config |= {"max_position_embeddings": 163840, "topk_method": "noaux_tc", "moe_layer_freq": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = architecture_in(tmp_path)
    assert sum(map(math.prod, tensor_shapes(model).values())) == pytest.approx(671e9, rel=1e-3)
    assert {cache_bytes_per_token(model, "bfloat16", ranks) for ranks in (1, 8)} == {61 * 576 * 2}
    assert flops_of(model).pair == 61 * 2 * 128 * (192 + 128)


def test_the_published_glm_4_5_air_has_its_size_and_rotates_half_a_head(tmp_path):
    config = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}
    config |= {"partial_rotary_factor": 0.5, "rope_theta": 1000000, "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = architecture_in(tmp_path)
    assert sum(map(math.prod, tensor_shapes(model).values())) == pytest.approx(106e9, rel=0.01)
    assert model.rope_frequencies == pytest.approx([1e6 ** -(step / 32) for step in range(32)])


@pytest.mark.parametrize(
    ("name", "overrides", "feature"),
    [
        ("glm4_moe", {"norm_topk_prob": False}, "experts whose weights do not sum to 1"),
        ("glm4_moe", {"n_group": 3}, "3 groups for 8 experts"),
        ("glm4_moe", {"hidden_act": "gelu"}, "the activation gelu"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"v_head_dim": 32}, "values that are wider than keys"),
        ("qwen3_5_text", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "4 value heads for 3 key heads"),
    ],
)
def test_what_the_layers_would_compute_differently_is_refused(todays, name, overrides, feature):
    with pytest.raises(ConfigError, match=f"the model uses {feature}"):
        architecture_in(todays(name), **overrides)


@pytest.mark.parametrize(
    ("overrides", "setting", "message"),
    [
        ({}, CP2, "cannot split linear attention"),
        ({"linear_num_key_heads": 1}, TP2, "1 key heads of linear attention"),
        ({"shared_expert_intermediate_size": 25}, TP2, "25 units of a shared expert"),
    ],
)
def test_a_layout_that_cannot_split_a_layer_is_refused(todays, overrides, setting, message):
    model = architecture_in(todays("qwen3_5_moe_text"), **overrides)
    with pytest.raises(ConfigError, match=message):
        check_learner(load_config(None, [setting]), model)


def test_linear_attention_has_a_state_in_the_place_of_a_cache(todays):
    model, config = architecture_in(todays("qwen3_5_text")), load_config(None, [])
    resolve_device(config, has_gpus=False)
    # Two layers cache two heads' keys and values. Two keep four heads' states, and three inputs.
    per_token, states, inputs = 2 * 2 * 2 * 16, 2 * 4 * 8 * 16, 2 * 3 * 96
    assert state_bytes_per_sequence(model, "bfloat16", 2) == (4 * states + 2 * inputs) / 2
    each = 4 * (per_token * (10 + config.rollout.max_new_tokens) + states + inputs)
    assert estimate_memory(config, model, 10).rollout_cache == each * config.rollout.max_running
    costs = estimate_costs(config, model, GPUS["h100"])
    assert costs.state_tokens == (4 * states + 2 * inputs) / (2 * per_token)


def test_every_tensor_parallel_rank_holds_the_whole_vision_tower(todays):
    model, config = architecture_in(todays("qwen3_5")), load_config(None, [TP2])
    resolve_device(config, has_gpus=False)
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(model).items()}
    tower = sum(sizes.pop(name) for name in list(sizes) if ".visual." in name)
    trained = sum(size if "norm" in name else size / 2 for name, size in sizes.items())
    assert estimate_memory(config, model, 10).learner_state == 4 * tower + 16 * trained
