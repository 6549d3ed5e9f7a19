"""This module keeps a source's own config and tokenizer files, which its exports get.

transformers would write them in its present style, which its older releases misread or refuse.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from asyncrl.models.processor import processor_template

GENERATION_CONFIG = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FILES = (TEMPLATE_FILE, "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model*", "tekken.json"),
)
# These keys lead to files that an export does not have: code, and weights under another name.
DANGLING_KEYS = ("auto_map", "transformers_weights")
# These keys count the layers of multi-token prediction, which an export does not have either.
DRAFT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def write_config(values: dict[str, Any], hf_config: Any, folder: Path) -> None:
    """Write the source's config, with what must change in it to describe the exported weights."""
    values = {key: value for key, value in values.items() if key not in DANGLING_KEYS}
    values = _without_drafts(values)
    values["architectures"] = hf_config.architectures
    if values.get("tie_word_embeddings", False) != hf_config.tie_word_embeddings:
        values["tie_word_embeddings"] = hf_config.tie_word_embeddings
    (folder / "config.json").write_text(json.dumps(values, indent=2))


def _without_drafts(values: dict[str, Any]) -> dict[str, Any]:
    values = values | {key: 0 for key in DRAFT_KEYS if key in values}
    if text := values.get("text_config"):
        values["text_config"] = _without_drafts(text)
    return values


def copy_tokenizer(source: Path, new_template: str | None, folder: Path) -> None:
    """Copy the tokenizer's files. A new chat template goes wherever the source keeps its own."""
    for pattern in TOKENIZER_FILES + (TEMPLATE_FILES if new_template is None else ()):
        for file in source.glob(pattern):
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    if new_template is None:
        return
    settings_file = folder / "tokenizer_config.json"
    settings = json.loads(settings_file.read_bytes()) if settings_file.exists() else {}
    has_template_file = (source / TEMPLATE_FILE).exists()
    if has_template_file or processor_template(source):  # A processor reads only such a file.
        (folder / TEMPLATE_FILE).write_bytes(new_template.encode())
    if "chat_template" in settings or not has_template_file:
        settings_file.write_text(json.dumps(settings | {"chat_template": new_template}, indent=2))
