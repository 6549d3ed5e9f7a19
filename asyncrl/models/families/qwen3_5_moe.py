"""This is Qwen3.5 with experts as it is published, with a vision tower."""

from asyncrl.models.families import qwen3_5_moe_text
from asyncrl.models.families.shared import qwen3_5_style

FAMILY = qwen3_5_style.with_vision(qwen3_5_moe_text.FAMILY, "qwen3_5_moe")
