"""The doctor's short run uses this reward, since a random model would score 0 on any real one."""

import zlib


def compute_score(solution_str: str) -> float:
    """Return a number between 0 and 1 that depends arbitrarily on the response."""
    return zlib.crc32(solution_str.encode(errors="replace")) / 2**32
