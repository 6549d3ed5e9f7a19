"""These functions turn a tiny model into the kinds of folder that users bring."""

import json
import shutil
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import fetch_weights, open_source
from tests.support import reference

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def checked_source(folder, **overrides):
    settings = ModelSettings(path=str(folder), overrides=overrides)
    return fetch_weights(settings, open_source(settings))


def edit_json(file, without=(), **changes):
    values = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: x for key, x in values.items() if key not in without}))


def edit_tensors(file, change):
    """Replace the file's tensors with what `change` makes of them."""
    tensors = {name: x.clone() for name, x in change(load_file(file)).items()}
    save_file(tensors, file, {"format": "pt"})


def with_tensors(base, folder, change):
    """Copy the base, and change the copy's tensors."""
    shutil.copytree(base, folder)
    edit_tensors(folder / "model.safetensors", change)
    return folder


def with_own_head(tensors):
    return tensors | {HEAD: tensors[EMBEDDING].roll(1, dims=0)}


def make_adapter(base, folder, seed=0, **options):
    """Let PEFT write an adapter for the base, with random values in all that it trains."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | options
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(reference.load(base), LoraConfig(task_type="CAUSAL_LM", **options))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(folder)
    return folder


def make_expert_adapter(base, folder):
    """Write an adapter with factors for each expert, as PEFT did under transformers 4."""
    make_adapter(base, folder, target_modules=["q_proj"])
    edit_json(folder / "adapter_config.json", target_modules=["q_proj", *PROJECTIONS[4:]])
    factors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = 0.2 * torch.randn(4, weight.shape[1])
            factors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 4)
    edit_tensors(folder / "adapter_model.safetensors", lambda tensors: tensors | factors)
    return folder


def load_with_peft(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(reference.load(base), adapter).eval()
