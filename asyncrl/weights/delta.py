"""A delta is the exact difference between two versions of a bucket, in 16-bit words.

It holds the gaps between the words that changed, and by how much they did. Both are small numbers,
so their digits are sorted by significance and compressed.
"""

import numpy as np
import pyarrow as pa

MOST_CHANGED = 0.25  # if a larger fraction of words changed, a delta is not worth its time
GLANCE_WORDS = 1000  # a sample of this size is compared first, since finding many changes is slow
BLOCK_WORDS = 2**19  # this many words are compared at a time, to stay in the processor's cache
BLOCK_CHANGES = 2**16  # this many changes are applied at a time, for the same reason
LONGEST_GAP = 2**15  # a word counts as changed this often, so that every gap fits in 16 bits
COUNT_BYTES = 8
PLANES = 4  # the low and the high bytes of the gaps, and those of the changes


def make_delta(old: np.ndarray, new: np.ndarray) -> bytes | None:
    """Return the delta from `old` to `new`, or None where a full copy is the better choice."""
    if len(old) != len(new):
        return None
    before, after = old.view(np.int16), new.view(np.int16)
    glance = slice(None, None, len(after) // GLANCE_WORDS | 1)  # odd, to see both halves of a float
    if np.mean(before[glance] != after[glance]) > 1.5 * MOST_CHANGED:
        return None
    all_places, all_changes, count = list[np.ndarray](), list[np.ndarray](), 0
    for start in range(0, len(after), BLOCK_WORDS):
        differences = after[start : start + BLOCK_WORDS] - before[start : start + BLOCK_WORDS]
        places = _changed_places(differences)
        # A gap needs only a place's low 16 bits, which the block's start does not change.
        all_places.append(places.astype(np.uint16))
        all_changes.append(_take(differences, places))
        count += len(places)
        if count > MOST_CHANGED * len(after):
            return None
    gaps = np.diff(np.concatenate(all_places), prepend=np.uint16(0))
    changes = np.concatenate(all_changes)
    folded = (changes << 1) ^ (changes >> 15)  # -1, 1, -2 and 2 become 1, 2, 3 and 4
    digits = [gaps, gaps >> 8, folded, folded >> 8]
    planes = np.concatenate(digits, dtype=np.uint8, casting="unsafe")
    delta = count.to_bytes(COUNT_BYTES, "little") + pa.compress(planes, "zstd", asbytes=True)
    return delta if len(delta) < len(new) else None


def apply_delta(bucket: np.ndarray, delta: bytes) -> None:
    """Change the bucket in place. Raises ValueError if the delta cannot be one for this bucket."""
    words, count = bucket.view(np.uint16), int.from_bytes(delta[:COUNT_BYTES], "little")
    if count > len(words):
        raise ValueError("the delta is longer than its bucket")
    try:
        unpacked = pa.decompress(memoryview(delta)[COUNT_BYTES:], count * PLANES, "zstd")
        planes, last = np.frombuffer(unpacked, np.uint8).reshape(PLANES, count), 0
        for start in range(0, count, BLOCK_CHANGES):
            digits = planes[:, start : start + BLOCK_CHANGES].astype(np.uint16)
            gaps, folded = digits[0::2] | (digits[1::2] << 8)
            places = gaps.astype(np.intp)
            places[0] += last
            places = places.cumsum()  # an in-place sum would hold the interpreter's lock
            words[places] = _take(words, places) + ((folded >> 1) ^ -(folded & 1))
            last = places[-1]
    except (OSError, IndexError) as error:
        raise ValueError(f"the delta is damaged: {error}") from None


def _changed_places(differences: np.ndarray) -> np.ndarray:
    """Search eight words at a time first, since numpy takes long for each flag that it visits."""
    count = len(differences)
    flags = np.empty(count + -count % 8, bool)
    np.not_equal(differences, 0, out=flags[:count])
    flags[count:], flags[::LONGEST_GAP] = False, True
    eights = flags.view(np.uint64)
    (coarse,) = (eights != 0).nonzero()
    (fine,) = _take(eights, coarse).view(bool).nonzero()
    return _take(coarse << 3, fine >> 3) | (fine & 7)


def _take(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    return values.take(places, mode="clip")  # clipping is twice as fast as checking the places
