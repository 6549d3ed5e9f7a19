"""Groups as a Parquet file, with a row for each response."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncrl.store.files import write_atomically
from asyncrl.trajectory import Group

SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "group": pa.int64(),
        "epoch": pa.int64(),
        "source": pa.string(),
        "row": pa.int64(),
        "max_lag": pa.int64(),
        "prompt_tokens": pa.list_(pa.int32()),
        "tokens": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "finish": pa.string(),
    }
)


def write_samples(path: Path, step: int, groups: list[Group]) -> None:
    rows = [
        {
            "step": step,
            "group": group.id,
            "epoch": group.epoch,
            "source": group.prompt.source,
            "row": group.prompt.row,
            "max_lag": group.max_lag,
            "prompt_tokens": np.asarray(group.prompt.tokens),
            "tokens": np.asarray(trajectory.tokens),
            "logprobs": np.asarray(trajectory.logprobs),
            "versions": np.asarray(trajectory.versions),
            "loss_mask": np.ones(len(trajectory.tokens), bool),
            "reward": trajectory.reward,
            "advantage": trajectory.advantage,
            "finish": trajectory.finish,
        }
        for group in groups
        for trajectory in group.trajectories
    ]
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), buffer, compression="zstd")
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, buffer.getvalue().to_pybytes())
