"""The tests of Qwen3.5, DeepSeek-V3 and GLM-4.5 share these models and comparisons."""

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.learner.common import as_samples, assert_matches_reference, make_step
from tests.support import reference
from tests.support.todays_models import QWEN3_5

YARN = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 16}
DEEPSEEK_YARN = YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.6}
# These changes to the tiny models' configs cover the choices that each family leaves open.
CHANGES = {
    "qwen3_5": {"tie_word_embeddings": True},
    "qwen3_5_text": {"rope_parameters": QWEN3_5["rope_parameters"] | YARN},
    "qwen3_5_moe": {},
    "qwen3_5_moe_text": {},
    # Megatron's own router would score these groups by three experts each.
    "deepseek_v3": {"rope_parameters": DEEPSEEK_YARN, "num_experts_per_tok": 3},
    "moonlight": {"n_shared_experts": 2, "rms_norm_eps": 1e-3, "rope_interleave": False},
    "glm4_moe": {},
}
ROUTER_BIAS, VISION = "e_score_correction_bias", "model.visual."
# The tiny Qwen3.5 is sensitive to rounding: changing its weights' last bits moves transformers' own
# log-probabilities by 1e-5, and a first step's rounding then carries over into the second.
LINEAR_ATTENTION_SLACK = 10


def load(folder):
    """Load a model with transformers. Text sends no gradient to a vision tower."""
    if not hasattr(AutoConfig.from_pretrained(folder), "vision_config"):
        return reference.load(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    model.model.visual.requires_grad_(False)
    return model


def without_buffers(folder, results):
    """Check that the untrained tensors are the files', and keep what transformers also lists."""
    given = load_file(folder / "model.safetensors")
    for result in results:
        for name in given:
            if name.endswith(ROUTER_BIAS) or name.startswith(VISION):
                assert torch.equal(result["weights"][name], given[name])
                result["gradients"].pop(name, None)
            if name.endswith(ROUTER_BIAS):
                del result["weights"][name]
    return results


def assert_matches(folder, steps, results, compare_gradients=True, model=None):
    results, model = without_buffers(folder, results), model or load(folder)
    slack = LINEAR_ATTENTION_SLACK if model.config.model_type.startswith("qwen3_5") else 1
    assert_matches_reference(folder, steps, results, compare_gradients, model, slack)


def check(train, folder, overrides):
    """Train for two steps, and compare each with transformers."""
    steps = [make_step(1), make_step(2)[:1]]
    assert_matches(folder, steps, train(folder, overrides, steps))


def told_random_routes(folder, rounds, known_tokens):
    """Give each response random routes, and return a transformers model that follows them."""
    model, chance, routes, current = load(folder), np.random.default_rng(0), {}, {}
    layers = model.get_decoder().layers
    routers = {n: x.mlp.gate for n, x in enumerate(layers) if hasattr(x.mlp, "gate")}
    last = routers[len(layers) - 1]
    responses = [t for groups in rounds for group in groups for t in group.trajectories]
    for response, sample in zip(responses, as_samples(rounds).values(), strict=True):
        ids = (*sample["prompt_tokens"], *sample["tokens"])
        merits = chance.random((min(len(ids) - 1, known_tokens), len(layers), last.num_experts))
        drawn = merits.argsort()[..., : last.top_k].astype(np.uint8)
        response.streams["routes"] = routes.setdefault(ids, drawn).tobytes()

    def look_up(_, inputs):
        current["routes"] = routes[tuple(inputs[0][0].tolist())]

    def route(router, output, layer):
        logits, _, chosen = output
        told = torch.from_numpy(current["routes"][:, layer]).long()
        chosen = torch.cat([told, chosen[len(told) :]])
        scores = (logits.sigmoid() if hasattr(router, ROUTER_BIAS) else logits.exp()).gather(
            1, chosen
        )
        gain = getattr(router, "routed_scaling_factor", 1)
        return logits, gain * scores / scores.sum(dim=1, keepdim=True), chosen

    model.register_forward_pre_hook(look_up)
    for number, router in routers.items():
        router.register_forward_hook(lambda router, _, x, layer=number: route(router, x, layer))
    return model
