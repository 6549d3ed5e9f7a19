"""This is the dense Qwen3.5 without its vision tower."""

from dataclasses import replace
from typing import Any

from asyncrl.models.architecture import Architecture
from asyncrl.models.families import llama
from asyncrl.models.families.shared import qwen3_5_style


def _read_config(hf_config: Any) -> Architecture:
    return qwen3_5_style.read_config(hf_config, hf_config.intermediate_size)


FAMILY = replace(
    llama.FAMILY, name="qwen3_5_text", read_config=_read_config, layers=qwen3_5_style.layers
)
