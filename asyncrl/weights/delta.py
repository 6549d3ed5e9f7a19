"""A delta is the exact difference between two versions of a bucket, in 16-bit words.

It holds the gaps between the words that changed, and by how much they did. Both are small numbers,
so their bytes are sorted by significance and compressed.
"""

import numpy as np
import pyarrow as pa

MOST_CHANGED = 0.25  # if a larger fraction of words changed, a delta is not worth its time
BLOCK_WORDS = 2**18  # compared at a time, so that comparing takes no memory to speak of
GLANCE_WORDS = 1000  # compared first, since finding the changes is slow when there are many
COUNT_BYTES = 8
RECORD = np.dtype([("gap", "<u4"), ("change", "<u2")])


def make_delta(old: np.ndarray, new: np.ndarray) -> bytes | None:
    """Return the delta from `old` to `new`, or None where a full copy is the better choice."""
    if len(old) != len(new) or len(new) >= 2**33:
        return None
    before, after = old.view(np.uint16), new.view(np.uint16)
    glance = slice(None, None, len(after) // GLANCE_WORDS | 1)  # odd, to see both halves of a float
    if np.mean(before[glance] != after[glance]) > 1.5 * MOST_CHANGED:
        return None
    found, count = [np.empty(0, np.int64)], 0
    for start in range(0, len(after), BLOCK_WORDS):
        block = slice(start, start + BLOCK_WORDS)
        found.append(start + np.flatnonzero(before[block] != after[block]))
        count += len(found[-1])
        if count > MOST_CHANGED * len(after):
            return None
    places = np.concatenate(found)
    records = np.empty(len(places), RECORD)
    records["gap"] = np.diff(places, prepend=0)
    records["change"] = after[places] - before[places]
    planes = records.view(np.uint8).reshape(-1, RECORD.itemsize).T.tobytes()
    delta = len(places).to_bytes(COUNT_BYTES, "little") + pa.compress(planes, "zstd", asbytes=True)
    return delta if len(delta) < len(new) else None


def apply_delta(bucket: np.ndarray, delta: bytes) -> None:
    """Change the bucket in place. Raises ValueError if the delta cannot be one for this bucket."""
    words, count = bucket.view(np.uint16), int.from_bytes(delta[:COUNT_BYTES], "little")
    if count > len(words):
        raise ValueError("the delta is longer than its bucket")
    try:
        planes = pa.decompress(delta[COUNT_BYTES:], count * RECORD.itemsize, "zstd", asbytes=True)
        by_record = np.frombuffer(planes, np.uint8).reshape(RECORD.itemsize, count).T
        records = np.frombuffer(by_record.tobytes(), RECORD)
        words[np.cumsum(records["gap"], dtype=np.int64)] += records["change"]
    except (OSError, IndexError) as error:
        raise ValueError(f"the delta is damaged: {error}") from None
