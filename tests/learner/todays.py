"""The tests of Qwen3.5, DeepSeek-V3 and GLM-4.5 share these models and comparisons."""

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.learner.common import assert_matches_reference, make_step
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
            if name.endswith("e_score_correction_bias"):
                assert torch.equal(result["weights"].pop(name), given[name])
                result["gradients"].pop(name, None)
            elif name.startswith("model.visual."):
                assert torch.equal(result["weights"][name], given[name])
                result["gradients"].pop(name, None)
    return results


def check(train, folder, overrides):
    """Train for a step, and compare it with transformers."""
    steps = [make_step(1)]
    results = without_buffers(folder, train(folder, overrides, steps))
    assert_matches_reference(folder, steps, results, model=load(folder))
