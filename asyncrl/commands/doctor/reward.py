"""The reward of the doctor's short run. A random model would score 0 on any real one."""

import zlib


def compute_score(solution_str: str) -> float:
    return zlib.crc32(solution_str.encode(errors="replace")) / 2**32
