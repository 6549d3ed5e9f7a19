"""The responses of a step or of an evaluation are saved in a Parquet file.

A response has one row, except that an episode has a row for each of its sequences.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncrl.algo.streams import all_streams
from asyncrl.errors import RunError
from asyncrl.models.images import image_name
from asyncrl.records.files import drafting
from asyncrl.trajectory import Floats, Group, Image, Ints, Prompt, Trajectory

ROW_GROUP_BYTES = 2**23
RESPONSE = {
    "row": pa.int64(),
    "prompt_tokens": pa.list_(pa.int32()),
    "images": pa.list_(pa.struct({"file": pa.string(), "tokens": pa.int32()})),
    "tokens": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "versions": pa.list_(pa.int32()),
    "loss_mask": pa.list_(pa.bool_()),
    "reward": pa.float64(),
    "scores": pa.map_(pa.string(), pa.float64()),
    "finish": pa.string(),
    "turns": pa.int64(),
    "sequence": pa.int64(),  # Each further sequence follows the one before it.
}
TRAINED = {
    "step": pa.int64(),
    "group": pa.int64(),
    "epoch": pa.int64(),
    "source": pa.string(),
    "max_lag": pa.int64(),
    "advantage": pa.float64(),
    "straggler": pa.bool_(),
}
EVALUATED = {"version": pa.int64(), "set": pa.string(), "text": pa.string(), "error": pa.string()}


def write_samples(
    path: Path, step: int, groups: list[Group], left_out: Collection[str] = ()
) -> None:
    """Save a step's groups. A stream's column is null if it is left out, or a response lacks it."""
    streams = _stream_columns()

    def rows() -> Iterator[tuple[dict[str, Any], int]]:
        for group in groups:
            shared = {"step": step, "group": group.id, "epoch": group.epoch}
            shared |= {"max_lag": group.max_lag}
            for number, trajectory in _sequences_of(group.trajectories):
                own = {"source": group.prompt.source, "advantage": trajectory.advantage}
                own |= {"straggler": trajectory.straggler, "sequence": number}
                own |= {x: trajectory.streams.get(x) for x in streams if x not in left_out}
                yield shared | own | _response(group.prompt, trajectory), trajectory.size

    _write(path, rows(), TRAINED | streams | RESPONSE)


def read_groups(path: Path) -> list[Group]:
    """Read back as much of what `write_samples` was given as the learner needs."""
    streams = _stream_columns()  # an older file may lack some of them
    groups: dict[int, Group] = {}
    for row in pq.read_table(path).to_pylist():
        images = tuple(Image(int(x["file"], 16), x["tokens"]) for x in row.get("images") or ())
        prompt = Prompt(row["source"], row["row"], Ints(row["prompt_tokens"]), "{}", images)
        group = Group(row["group"], row["epoch"], row["max_lag"], prompt, [])
        response = Trajectory(
            tokens=Ints(row["tokens"]),
            logprobs=Floats(row["logprobs"]),
            versions=Ints(row["versions"]),
            observations=[(at, at + 1) for at, own in enumerate(row["loss_mask"]) if not own],
            prompt=prompt.tokens,
            scores=dict(row["scores"]),
            streams={name: row[name] for name in streams if row.get(name)},
            **{key: row[key] for key in ("finish", "reward", "advantage", "turns")},
        )
        responses = groups.setdefault(group.id, group).trajectories
        (responses[-1].further if row.get("sequence") else responses).append(response)
    return list(groups.values())


def image_names_in(path: Path) -> set[str]:
    """Return the files in the run's images/ that these samples need. Older samples need none."""
    if "images" not in pq.read_schema(path).names:
        return set()
    rows = pq.read_table(path, columns=["images"])["images"].to_pylist()
    return {image["file"] for images in rows for image in images}


def write_eval_samples(
    path: Path,
    version: int,
    responses: list[tuple[Prompt, Trajectory]],
    decode: Callable[[Ints], str],
) -> None:
    """Save an evaluation's responses, each with its decoded text."""
    rows = (
        (
            {
                "version": version,
                "set": prompt.source,
                "text": decode(x.tokens),
                "error": x.reward_error,
                "sequence": number,
            }
            | _response(prompt, x),
            x.size,
        )
        for prompt, response in responses
        for number, x in _sequences_of([response])
    )
    _write(path, rows, EVALUATED | RESPONSE)


def _sequences_of(responses: list[Trajectory]) -> Iterator[tuple[int, Trajectory]]:
    """Yield the responses' sequences, each with its number within its response."""
    for response in responses:
        yield from enumerate(response.one_for_each_sequence())


def _stream_columns() -> dict[str, Any]:
    """Every stream that travels has a column of its name, which holds a trajectory's bytes."""
    names = [name for name, stream in all_streams().items() if stream.travels]
    if taken := [name for name in names if name in TRAINED | RESPONSE]:
        raise RunError(f"A stream cannot be named {taken[0]}: the samples have such a column.")
    return dict.fromkeys(names, pa.large_binary())


def _response(prompt: Prompt, trajectory: Trajectory) -> dict[str, Any]:
    return {
        "row": prompt.row,
        "prompt_tokens": np.asarray(trajectory.prompt_in(prompt)),
        "images": [{"file": image_name(x.key), "tokens": x.tokens} for x in prompt.images],
        "tokens": np.asarray(trajectory.tokens),
        "logprobs": np.asarray(trajectory.logprobs),
        "versions": np.asarray(trajectory.versions),
        "loss_mask": trajectory.loss_mask,
        "reward": trajectory.reward,
        "scores": list(trajectory.scores.items()),
        "finish": trajectory.finish,
        "turns": trajectory.turns,
    }


def _write(path: Path, rows: Iterable[tuple[dict[str, Any], int]], columns: dict[str, Any]) -> None:
    """Write rows, each given with its size, a few at a time. A whole step can take gigabytes."""
    path.parent.mkdir(exist_ok=True)
    schema, batch, filled = pa.schema(columns), list[dict[str, Any]](), 0
    with (
        drafting(path) as draft,
        draft.open("wb") as file,
        # Without dictionaries, the file is smaller and is written faster.
        pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False) as writer,
    ):
        for row, size in rows:
            if filled >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(batch, schema))
                batch, filled = [], 0
            batch.append(row)
            filled += size + row["prompt_tokens"].nbytes
        writer.write_table(pa.Table.from_pylist(batch, schema))
