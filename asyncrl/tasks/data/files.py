"""This module reads the rows of a file, a folder, a Hugging Face dataset or the built-in task."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from asyncrl.errors import ConfigError
from asyncrl.tasks.data import arithmetic, text_files
from asyncrl.tasks.data.rows import Rows

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<subset>[\w.-]+))?(@(?P<split>.+))?")
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
BATCH_ROWS = 1024  # Arrow cannot read a very large nested column at once
BATCH_BYTES = 64 * 2**20  # so that rows with images are read a few at a time

IsHeader = Callable[[list[str]], bool]


def resolve_source(setting: str, source: str) -> str:
    """Return the source's name in a form that does not depend on the working directory."""
    if source == arithmetic.NAME:
        return source
    path, split = _path_and_split(source)
    if path.exists():
        return str(path.absolute()) + (f"@{split}" if split else "")
    if is_on_hub(source):
        return source
    raise ConfigError(f"{setting}: there is no file {source}.")


def is_on_hub(source: str) -> bool:
    path = _path_and_split(source)[0]
    looks_local = path.parent.is_dir() or _format_of(path) in FORMATS
    return bool(HUB_NAME.fullmatch(source)) and not looks_local


def folder_of(source: str) -> Path:
    """Return the folder in which the relative paths in a source's rows start."""
    if source == arithmetic.NAME or is_on_hub(source):
        return Path.cwd()
    path = _path_and_split(source)[0]
    return path if path.is_dir() else path.parent


def read_rows(source: str, held_out: bool, is_header: IsHeader) -> Rows:
    """Yield a source's rows, each with its place.

    If the source has splits and names none, `held_out` chooses the test split over the training
    one. `is_header` recognises the header of a CSV or TSV file.
    """
    if source == arithmetic.NAME:
        yield from ((source, row) for row in arithmetic.rows(held_out))
    elif is_on_hub(source):
        batches = load_from_hub(source, held_out).with_format("arrow").iter(BATCH_ROWS)
        yield from _rows_of(source, batches)
    else:
        path, split = _path_and_split(source)
        for file in _files_in(path, split, held_out) if path.is_dir() else [path]:
            try:
                yield from _read_file(file, is_header)
            except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
                raise ConfigError(f"Cannot read {file}: {error}") from None


def uses_semicolons(source: str, is_header: IsHeader) -> bool:
    """Return whether the source is a CSV file with semicolons between its cells.

    Spreadsheets write those where the comma is the decimal mark.
    """
    path = Path(source)
    is_table = path.is_file() and _format_of(path) == ".csv"
    return is_table and text_files.find_header(path, is_header)[1] == ";"


def load_from_hub(source: str, held_out: bool) -> Any:
    """Load one split of the dataset that is named as `owner/name:subset@split`."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or each load is reported to a host
    import datasets

    parts = HUB_NAME.fullmatch(source)
    assert parts is not None
    try:
        loaded = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"])
    except Exception as error:
        reason = " ".join(str(error).split())[:500]
        raise ConfigError(
            f"{source} is not a file, and Hugging Face did not provide it: {reason} "
            "A dataset is named as owner/name:subset@split."
        ) from None
    return loaded if parts["split"] else loaded[_choose_split(source, list(loaded), held_out)]


def _path_and_split(source: str) -> tuple[Path, str | None]:
    path = Path(source).expanduser()
    if path.exists() or "@" not in path.name:
        return path, None
    name, _, split = path.name.rpartition("@")
    return path.parent / name, split


def _choose_split(source: str, splits: list[str], held_out: bool) -> str:
    usual = [name for name in splits if name in (HELD_OUT_SPLITS if held_out else ("train",))]
    if len(usual) != 1:
        raise ConfigError(f"{source}: add @split, with one of {', '.join(splits)}.")
    return usual[0]


def _files_in(folder: Path, split: str | None, held_out: bool) -> list[Path]:
    """List one split's files, in a dataset saved by `datasets` or in a plain folder."""
    if (folder / "dataset_dict.json").exists():
        splits = sorted(path.parent.name for path in folder.glob("*/state.json"))
        split = split or _choose_split(str(folder), splits, held_out)
        if split not in splits:
            raise ConfigError(f"{folder} has no split {split}. It has {', '.join(splits)}.")
        folder = folder / split
    if (folder / "state.json").exists():
        try:
            listed = json.loads((folder / "state.json").read_text())["_data_files"]
            return [folder / entry["filename"] for entry in listed]
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{folder / 'state.json'} does not list a dataset's files.") from None
    files = sorted(path for path in folder.glob("[!.]*") if _format_of(path) in FORMATS)
    words = {file: set(re.findall("[a-z]+", file.name.lower())) for file in files}
    named = set().union(*words.values()) & {"train", *HELD_OUT_SPLITS}
    if split or named:  # never train on a test file that lies beside the training one
        split = split or _choose_split(str(folder), sorted(named), held_out)
        own_word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        files = [file for file in files if own_word.search(file.name.lower())]
    if not files:
        raise ConfigError(f"{folder} has no data files{f' of the split {split}' if split else ''}.")
    return files


def _format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, is_header: IsHeader) -> Rows:
    match _format_of(path):
        case ".jsonl" | ".ndjson":
            return text_files.read_jsonl(path)
        case ".json":
            return text_files.read_json(path)
        case ".csv" | ".tsv":
            return text_files.read_delimited(path, is_header)
        case ".parquet":
            file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            return _rows_of(str(path), file.iter_batches(_batch_rows(file), use_threads=False))
        case ".arrow":
            return _rows_of(str(path), pa.ipc.open_stream(pa.OSFile(str(path))))
    raise ConfigError(f"{path}: a data file must end in one of {', '.join(FORMATS)}.")


def _batch_rows(file: pq.ParquetFile) -> int:
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    row_bytes = max((x.total_byte_size // max(1, x.num_rows) for x in groups), default=0)
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, row_bytes)))


def _rows_of(name: str, batches: Iterable[Any]) -> Rows:
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows):
        yield f"{name}, row {number}", row
