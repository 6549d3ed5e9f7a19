"""The five families keep the identity under which their runs were stored, and their refusals."""

import subprocess
import sys

import pytest

from asyncrl import ConfigError, load_config
from asyncrl.config.schema import ModelSettings
from asyncrl.launch.preflight.resume import learner_identity
from asyncrl.models.architecture import cache_bytes_per_token
from asyncrl.models.source import open_architecture, open_source

# These are what the first release wrote into a run's folder. Never change them.
COMMON = {
    "layers": 2,
    "hidden_size": 32,
    "mlp_size": 48,
    "heads": 4,
    "kv_heads": 2,
    "head_size": 8,
    "vocab_size": 64,
    "context_length": 2048,
    "norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tied_embeddings": False,
    "pad_token": 0,
}
SCALING = {"rope_theta": 100.0, "factor": 128.0, "original_max_position_embeddings": 16}
LLAMA3 = SCALING | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MOE = {"family": "qwen3_moe", "head_size": 16, "mlp_size": 16, "experts": 4, "experts_per_token": 2}
IDENTITIES = {
    "llama": {
        "family": "llama",
        "tied_embeddings": True,
        "rope_theta": 100.0,
        "rope_scaling": LLAMA3,
    },
    "mistral": {"family": "mistral", "layers": 3, "vocab_size": 67},
    "qwen2": {
        "family": "qwen2",
        "rope_theta": 100.0,
        "rope_scaling": SCALING | {"rope_type": "yarn"},
    },
    "qwen3": {"family": "qwen3", "head_size": 16, "tied_embeddings": True},
    "moe": MOE | {"normalizes_experts": True},
    "raw-moe": MOE | {"tied_embeddings": True},
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_the_identity_is_that_of_the_first_release(models, name):
    config = load_config(None, [f"model.path={models[name]}"])
    identity = learner_identity(config, open_source(config.model))
    assert identity["model.architecture"] == COMMON | IDENTITIES[name]


@pytest.mark.parametrize(
    ("name", "overrides", "feature"),
    [
        ("moe", {"mlp_only_layers": [0]}, "dense layers among its experts"),
        ("moe", {"decoder_sparse_step": 2}, "dense layers among its experts"),
        ("moe", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("mistral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial rotary"),
    ],
)
def test_what_the_learner_would_compute_differently_is_refused(models, name, overrides, feature):
    with pytest.raises(ConfigError, match=f"the model uses {feature}"):
        open_architecture(ModelSettings(path=str(models[name]), overrides=overrides), "megatron")


def test_a_rank_caches_at_least_one_key_value_head(models):
    model = open_architecture(ModelSettings(path=str(models["qwen3"])))
    sizes = [cache_bytes_per_token(model, "bfloat16", ranks) for ranks in (1, 2, 4)]
    assert sizes == [256, 128, 128]


def test_the_families_need_no_transformers():
    code = (
        "import sys; from asyncrl.models.families import all_families; "
        "print(*all_families(), 'transformers' in sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe"} <= set(words)
    assert words[-1] == "False"
