"""This module checks a source of supervised data, and spools its dialogues to disk.

As with prompts, a large source has only its longest rows tokenised here, and the queue does the
others as it draws them.
"""

import functools
import tempfile
from array import array
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec import structs

from asyncrl.config.task import DataSettings, DataSource
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.chats import as_chat
from asyncrl.tasks.data.columns import (
    Columns,
    ColumnUse,
    find_dialogue_columns,
    names_a_prompt,
    prompt_of,
)
from asyncrl.tasks.data.dialogue_table import SIZE_BYTES, read_dialogue
from asyncrl.tasks.data.dialogues import Dialogue, dialogue_of
from asyncrl.tasks.data.files import read_rows
from asyncrl.tasks.data.inspection import Inspector
from asyncrl.tasks.data.loss_masks import LossMasker
from asyncrl.tasks.data.prepare import (
    Prepared,
    index_of,
    locate_row,
    places_to_tokenise,
    skip_long_rows,
)
from asyncrl.tasks.data.prompt_parts import part_columns
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row, check_depth, encode_row
from asyncrl.tasks.data.table import SourceInfo

USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


def prepare_dialogues(
    source: DataSource,
    settings: DataSettings,
    renderer: Renderer,
    masker: LossMasker,
    context: int,
    held_out: bool = False,
) -> Prepared:
    """Check and spool a source's rows. The index counts the tokens of a row's longest sequence."""
    try:
        prepared, lengths = _spool(source, settings, renderer, held_out)
        for place in places_to_tokenise(prepared.index, lengths, context, held_out):
            _tokenise(prepared, place, masker)
        skip_long_rows(prepared, source, "max_row_tokens", settings.max_row_tokens)
        if prepared.index["tokens"][0] < 0:  # `check` shows the first row.
            _tokenise(prepared, 0, masker)
        prepared.spool.flush()
    except OSError as error:
        raise ConfigError(f"Cannot spool {source.path} to $TMPDIR: {error}") from None
    if prepared.longest > context:
        raise ConfigError(
            f"{prepared.place_of_longest()}: it has {prepared.longest:,} tokens or more, which is "
            f"beyond the model's context of {context:,}. No row is cut. To skip such rows, set "
            "data.max_row_tokens."
        )
    return prepared


def _spool(
    source: DataSource, settings: DataSettings, renderer: Renderer, held_out: bool
) -> tuple[Prepared, np.ndarray]:
    """Write the dialogues to a temporary file. Return it with their lengths in characters."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the checked run)
    is_header = functools.partial(names_a_prompt, source=source)
    read = functools.partial(read_rows, source.path, held_out, is_header)
    use = ColumnUse({"prompt"}, renderer.template_columns, settings.ignore_columns)
    digest, numbers, sizes = xxhash.xxh3_64(), array("q"), array("q")
    columns, unanswered, first_unanswered = None, 0, ""
    for number, (where, row) in enumerate(read()):
        if columns is None:
            check_depth(row, where)
            columns, warnings = find_dialogue_columns(row, where, source, use)
            columns = structs.replace(columns, left_alone=(*use.ignored, *use.read))
            inspector, first_row = Inspector(columns, use, renderer, None), row
        if (dialogue := _checked(row, where, columns, renderer, inspector)) is None:
            unanswered, first_unanswered = unanswered + 1, first_unanswered or where
            continue
        encoded = encode_row(msgspec.to_builtins(dialogue, enc_hook=str), where)
        digest.update(encoded)
        numbers.append(number)
        sizes.append(spool.write(encoded))
    if columns is None:
        raise ConfigError(f"{source.path} has no rows.")
    if not numbers:
        raise ConfigError(
            f"No row of {source.path} has an assistant's turn in {columns.answer or columns.prompt}"
            ". If another column holds the responses, name it in data.answer_key."
        )
    if unanswered:
        warnings.append(
            f"Rows without an assistant's turn are skipped: {unanswered:,} of {source.label}. "
            f"The first is {first_unanswered}."
        )
    spool.flush()
    info = SourceInfo(source.label, source.name or Path(source.path).stem, columns)
    warnings += inspector.warnings.values()
    index, locate = index_of(numbers, sizes), functools.partial(locate_row, read)
    prepared = Prepared(info, spool, index, digest, "", warnings, locate)
    prepared.first_row = msgspec.json.decode(encode_row(first_row, source.path))
    return prepared, np.array(sizes)


def _checked(
    row: Row, where: str, columns: Columns, renderer: Renderer, inspector: Inspector
) -> Dialogue | None:
    if images := [name for name, kind in part_columns(row, columns).items() if kind == "image"]:
        raise ConfigError(
            f"{where}: the column {images[0]} has images, and supervised training takes none. To "
            f"train on the text alone, set data.ignore_columns=[{images[0]}]."
        )
    try:
        dialogue = dialogue_of(row, columns, renderer)
    except Exception as error:  # The user's prompt template may raise anything.
        raise ConfigError(f"{where}: {error}.") from None
    inspector.check_prompt(row, where, prompt := prompt_of(row, columns))
    if roles := [x["role"] for x in as_chat(prompt) if x["role"] not in USUAL_ROLES]:
        inspector.warnings.setdefault(
            "roles",
            f"{where}: a message has the unusual role {roles[0]!r}. Only those of 'assistant', "
            "or of 'gpt' in ShareGPT's layout, get a loss.",
        )
    return dialogue


def _tokenise(prepared: Prepared, place: int, masker: LossMasker) -> None:
    entry, spool = prepared.index[place], prepared.spool
    try:
        sequences = masker.sequences_of(read_dialogue(spool, entry))
    except Exception as error:  # A chat template may raise anything.
        raise ConfigError(f"{prepared.locate(int(entry['row']))}: {error}.") from None
    prepared.highest_token = max(prepared.highest_token, *(max(x.tokens) for x in sequences))
    encoded = msgspec.msgpack.encode(sequences)
    entry["tokens_start"], entry["tokens"] = spool.tell(), max(len(x.tokens) for x in sequences)
    spool.write(len(encoded).to_bytes(SIZE_BYTES) + encoded)
