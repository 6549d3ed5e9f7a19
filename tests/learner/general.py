"""The tests of the general route share these references and batches."""

import dataclasses
import functools
import io
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from asyncrl import ConfigError
from asyncrl.config.schema import ModelSettings
from asyncrl.models.images import image_path
from asyncrl.models.miniature import make_miniature
from asyncrl.models.parity_files import write_case
from asyncrl.models.shrinking import Shrinking
from asyncrl.models.source import open_source
from asyncrl.trajectory import Group, Image, Ints, Prompt, Trajectory
from tests.learner.common import ADAM, TEMPERATURE, as_samples
from tests.support import reference
from tests.support.images import VISION_MODELS, draw, make_vision_model
from tests.support.todays_models import make_todays_model

GENERAL = "learner.layers=transformers"
# Each of these architectures has something that the others lack.
ON_THE_TREE = {
    "gemma3": {},  # windows, and its own scale
    "gpt_oss": {},  # sinks
    "qwen3_next": {},  # linear attention
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True},  # learnt positions, and no torch.nn.Linear
    "phi": {},  # a bias on the logits
    "mixtral": {"num_local_experts": 4},  # other names in the files than in memory
    "deepseek_v3": {},  # values that are smaller than the keys, and a buffer
}
PLAIN = {"lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}}


def maker_of_models(tmp_path_factory):
    """Return a function that gives the folder of a tiny model by its name."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        if name in VISION_MODELS:
            return make_vision_model(folder, name)
        return make_todays_model(folder, name, **(ON_THE_TREE | PLAIN)[name])

    return make


def load(folder):
    """Load a model with eager attention, since the default one drops a cap on the scores."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return getattr(transformers, name).from_pretrained(folder, **options).eval()


def in_files(model, tensors):
    tensors = revert_weight_conversion(model, {name: x.detach().clone() for name, x in tensors})
    if model.config.model_type == "qwen3_vl_moe":  # The learner keeps to the published layout.
        tensors = {name: x.mT if ".experts." in name else x for name, x in tensors.items()}
    return tensors


def assert_trains_alike(model, steps, results):
    """Compare log-probabilities, the gradient's norm and the weights after each step."""
    optimizer = reference.adamw(model, **ADAM)
    for rounds, ours in zip(steps, results, strict=True):
        samples, before = as_samples(rounds), in_files(model, model.named_parameters())
        logprobs, _, norm = reference.train_step(
            model, optimizer, list(samples.values()), TEMPERATURE, max_norm=0.5
        )
        expected = {
            key: x for key, x in zip(samples, logprobs, strict=True) if samples[key]["advantage"]
        }
        after = in_files(model, model.named_parameters())
        differences = (
            reference.largest_difference(ours["logprobs"], expected),
            abs(ours["result"][1]["grad_norm"] / norm - 1),
            reference.largest_difference({name: ours["weights"][name] for name in after}, after),
        )
        assert np.less(differences, (1e-4, 1e-4, 2e-5)).all(), differences
        assert reference.largest_difference(before, after) > 5e-4


def only_one_response(rounds):
    group = rounds[0][0]
    return [Group(9, 0, 0, group.prompt, group.trajectories[-1:])]


def with_images(folder, images):
    """Return groups whose images are stored in `images`, and a model that knows them by their ids.

    The first two have the same text, the third has two images, and the last has none. One response
    has a placeholder id, which `generate` would take for an ordinary token.
    """
    import PIL.Image

    model, chance = load(folder), random.Random(0)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    placeholder, groups, shown, prompts = model.config.image_token_id, [], {}, {}
    for number, files in enumerate([[draw(1)], [draw(2)], [draw(1), draw(3, 16, 32)], []]):
        pictures, tokens, records = [PIL.Image.open(io.BytesIO(x)) for x in files], [3, 9], []
        for file, picture in zip(files, pictures, strict=True):
            tensors = processor(images=[picture], return_tensors="pt")
            grid = tensors.get("image_grid_thw")
            runs = (
                [4] * len(tensors["pixel_values"][0]) if grid is None else [int(grid.prod()) // 4]
            )
            tokens += [token for run in runs for token in [*[placeholder] * run, 11]]
            records.append(Image(int.from_bytes(file[-23:-16]) + 1, sum(runs)))
            image_path(images, records[-1].key).write_bytes(file)
        prompt = Prompt("", number, Ints(tokens), "{}", tuple(records))
        shown[number] = dict(processor(images=pictures, return_tensors="pt")) if pictures else {}
        responses = [Trajectory(advantage=x) for x in (1.0, -0.5, -0.7)]
        for response, stray in zip(responses, ([], [placeholder], []), strict=True):
            ids = [20, *stray, *(chance.randrange(5, 64) for _ in range(4))]
            response.extend(ids, [-4.0] * len(ids), 0)
            prompts[(*tokens, *ids)] = prompt
        groups.append(Group(number, 0, 0, prompt, responses))
    own_forward = model.forward

    def logits_given(prompt, ids):
        return as_generate_would(own_forward, model, ids, len(prompt.tokens), shown[prompt.row])

    model.logits_given = logits_given
    model.forward = lambda ids: SimpleNamespace(
        logits=logits_given(prompts[tuple(ids[0].tolist())], ids)
    )
    return groups, model


def as_generate_would(forward, model, ids, length, shown):
    """Return all logits. Placeholder ids after `length` get their embedding, and no image."""
    placeholder, embedding = model.config.image_token_id, model.get_input_embeddings()
    is_stray = (ids == placeholder) & (torch.arange(ids.shape[1]) >= length)
    if "image_grid_thw" in shown:
        shown = shown | {"mm_token_type_ids": ((ids == placeholder) & ~is_stray).int()}

    def restore(_, __, output):
        return torch.where(is_stray[..., None], embedding.weight[placeholder], output)

    with embedding.register_forward_hook(restore):
        return forward(ids.masked_fill(is_stray, 7), use_cache=False, **shown).logits


def write_parity_case(folder, config, target):
    source = open_source(ModelSettings(path=str(folder)))
    miniature = make_miniature(source.hf_config, source.architecture, Shrinking())
    write_case(miniature, source.architecture, config, target)


def check_at_start(config, model, folder, fast_paths=()):
    from asyncrl.learner.self_check import check_against_transformers

    return check_against_transformers(config, folder, fast_paths)


def check_with_flat_positions(config, model, folder):
    """Number the tokens by their places in the pack, as a model that ignored positions would."""
    from asyncrl.learner import microbatch

    def flat(*arguments, usual=microbatch.pack):
        packed = usual(*arguments)
        return dataclasses.replace(packed, positions=np.arange(len(packed.tokens)))

    with mock.patch.object(microbatch, "pack", flat), pytest.raises(ConfigError) as refusal:
        check_at_start(config, model, folder)
    return [str(refusal.value)]
