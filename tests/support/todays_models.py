"""These are the configs of tiny models of today's architectures, for `make_todays_model`."""

import copy
from pathlib import Path

from tests.support.tiny import SPECIAL, WORDS, make_tokenizer

IMAGE_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VOCABULARY = len(SPECIAL) + len(WORDS)
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 1,
}
DENSE = TEXT | {"intermediate_size": 48}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
QWEN3_5 = LINEAR | {
    "rope_parameters": THREE_AXES | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
BIASED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
LATENT = {key: value for key, value in DENSE.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
    "num_position_embeddings": 64,
}


def with_vision(text, **vision):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return {
        "text_config": text | {"vocab_size": VOCABULARY + len(IMAGE_TOKENS)},
        "vision_config": VISION | vision,
        "tie_word_embeddings": False,
        **{name: VOCABULARY + place for place, name in enumerate(names)},
    }


# Each name gives a model_type and its config.
CONFIGS = {
    "qwen3_5_text": ("qwen3_5_text", DENSE | QWEN3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", TEXT | QWEN3_5 | QWEN_EXPERTS),
    "qwen3_5": ("qwen3_5", with_vision(DENSE | QWEN3_5)),
    "qwen3_5_moe": ("qwen3_5_moe", with_vision(TEXT | QWEN3_5 | QWEN_EXPERTS)),
    "qwen3_vl": (
        "qwen3_vl",
        with_vision(
            DENSE | {"rope_parameters": THREE_AXES | {"mrope_section": [4, 2, 2]}},
            deepstack_visual_indexes=[0],
        ),
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        with_vision(
            DENSE
            | QWEN_EXPERTS
            | {
                "moe_intermediate_size": 12,
                "rope_parameters": THREE_AXES | {"mrope_section": [4, 2, 2]},
            },
            depth=3,
            deepstack_visual_indexes=[0, 1, 2],  # SGLang takes three for granted.
        ),
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        with_vision(
            DENSE | {"head_dim": 8, "rope_parameters": THREE_AXES | {"mrope_section": [2, 1, 1]}},
            window_size=16,
            fullatt_block_indexes=[1],
        ),
    ),
    "deepseek_v3": ("deepseek_v3", LATENT | BIASED_EXPERTS | {"q_lora_rank": 24, "n_group": 2}),
    "moonlight": ("deepseek_v3", LATENT | BIASED_EXPERTS | {"q_lora_rank": None}),
    "glm4_moe": (
        "glm4_moe",
        DENSE | BIASED_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    ),
    "qwen3_next": ("qwen3_next", DENSE | LINEAR | QWEN_EXPERTS),
    "gemma3": (
        "gemma3_text",
        DENSE | WINDOWS | {"query_pre_attn_scalar": 9, "tie_word_embeddings": True},
    ),
    "gemma3_with_vision": (
        "gemma3",
        {
            "text_config": DENSE | WINDOWS,
            "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
            | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
            "mm_tokens_per_image": 4,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        DENSE
        | WINDOWS
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    ),
}


def make_todays_model(folder: Path, name: str, seed: int = 0, **changes: object) -> Path:
    """Write a random model and its tokenizer into the folder. `changes` go into its config."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model_type, values = CONFIGS.get(name, (name, DENSE))
    has_vision = "vision_config" in values
    # transformers loads Qwen3.5's vocabulary as byte-level BPE, whatever the files say. That keeps
    # the words only if they are added tokens, and the spaces only if they belong to the words.
    added = [f" {word}" for word in WORDS] if model_type.startswith("qwen3_5") else []
    tokenizer = make_tokenizer(added or WORDS, IMAGE_TOKENS if has_vision else [])
    tokenizer.add_tokens(added)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    kind = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(values | changes)))
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("A_log"):  # The default would forget all within a few tokens.
                tensor.uniform_(-3, 0)
            elif tensor.ndim == 1:  # Norms of ones and biases of zeros would hide a mix-up.
                tensor.add_(0.2 * torch.randn_like(tensor))
            elif tensor.ndim > 1:
                tensor.normal_(0, 0.15)
    model.save_pretrained(folder)
    if name == "qwen3_vl_moe":  # Its experts were published transposed.
        tensors = {
            key: x.mT.contiguous() if ".experts." in key else x
            for key, x in model.state_dict().items()
        }
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
