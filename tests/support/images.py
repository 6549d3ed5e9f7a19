"""Tests use these tiny models with a vision tower, and these rows with images."""

import base64
import io
import json
from pathlib import Path

import numpy as np

from tests.support.tiny import REWARD, WORDS, make_tokenizer, task_settings
from tests.support.todays_models import DENSE, VOCABULARY, make_todays_model

VISION_MODELS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "smolvlm")
PARTS = (
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
)
TEMPLATE = "{% for m in messages %}<user> CONTENT <pad> {% endfor %}<bot>"
QWEN_TEMPLATE = TEMPLATE.replace(
    "CONTENT", "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
).replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
# Like the template that SmolVLM was first published with, this one takes only lists of parts.
SMOLVLM_TEMPLATE = TEMPLATE.replace("CONTENT", PARTS).replace("IMAGE", "<image>")
SMOLVLM_TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_PROCESSOR = COLOURS | {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
QWEN_PROCESSOR |= {"size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}
QWEN_PROCESSOR |= {"processor_class": "Qwen3VLProcessor"}
SMOLVLM_PROCESSOR = COLOURS | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
SMOLVLM_PROCESSOR |= {"do_image_splitting": True, "processor_class": "Idefics3Processor"}


def make_vision_model(folder: Path, name: str, seed: int = 0) -> Path:
    """Write a random model of `VISION_MODELS`, with the files that a published one has."""
    if name == "smolvlm":
        _make_smolvlm(folder, seed)
        files = {
            "preprocessor_config": SMOLVLM_PROCESSOR
            | {"image_processor_type": "Idefics3ImageProcessor"},
            "processor_config": {"image_seq_len": 4, "processor_class": "Idefics3Processor"},
            "chat_template": {"chat_template": SMOLVLM_TEMPLATE},
        }
        (folder / "chat_template.jinja").unlink()
    else:
        make_todays_model(folder, name, seed)
        files = {
            "preprocessor_config": QWEN_PROCESSOR
            | {"image_processor_type": "Qwen2VLImageProcessorFast"},
            "video_preprocessor_config": QWEN_PROCESSOR
            | {"video_processor_type": "Qwen3VLVideoProcessor"},
        }
        (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE)
    for stem, values in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(values, indent=2))
    return folder


def _make_smolvlm(folder: Path, seed: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    make_tokenizer(extra=SMOLVLM_TOKENS).save_pretrained(folder)
    text = DENSE | {"model_type": "llama", "num_hidden_layers": 2, "pad_token_id": 0}
    vision = {"hidden_size": 32, "intermediate_size": 48, "image_size": 16, "patch_size": 4}
    config = AutoConfig.for_model(
        "idefics3",
        text_config=text | {"vocab_size": VOCABULARY + len(SMOLVLM_TOKENS)},
        vision_config=vision | {"num_hidden_layers": 2, "num_attention_heads": 2},
        image_token_id=VOCABULARY,
        scale_factor=2,
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.ndim == 1:
                tensor.add_(0.2 * torch.randn_like(tensor))
            else:
                tensor.normal_(0, 0.15)
    model.save_pretrained(folder)


def draw(seed: int, width: int = 24, height: int = 16) -> bytes:
    """Return a PNG file of random pixels."""
    import PIL.Image

    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def data_url(content: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def make_image_task(folder: Path, name: str, rows: int = 8) -> list[str]:
    """Write a vision model, prompts and a reward, and return the overrides that train on them.

    Of each four rows, two have the same text and different images, one has two images, and one
    has none.
    """
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    make_vision_model(folder / "model", name)
    lines = []
    for row in range(rows):
        (folder / f"pictures/{row}.png").write_bytes(draw(row))
        word, path = WORDS[row // 4 % 50], f"pictures/{row}.png"
        prompt, images = [
            (f"{word} <image> w7 w8", [path]),
            (f"{word} <image> w7 w8", [path]),
            (f"<image> {word} <image> w9", [path, data_url(draw(1000 + row, 16, 32))]),
            (f"{word} w7 w8", []),
        ][row % 4]
        lines.append(json.dumps({"prompt": prompt, "images": images, "answer": "none"}))
    (folder / "data.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "reward.py").write_text(REWARD)
    return task_settings(folder)
