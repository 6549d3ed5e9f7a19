"""This module measures how fast a device multiplies large matrices, which bounds utilisation."""

import os
import subprocess
import sys
import time

from asyncrl.config import Config
from asyncrl.launch.placement import devices_of, fewest_nodes

SIZES = {"cpu": 2048, "cuda": 8192}
REPEATS = 8
SECONDS = 2.0  # the measurement is not repeated once it has taken this long
TIMEOUT_S = 300


def device_rate(config: Config) -> float | None:
    """Return one device's FLOPs a second, or None if this machine lacks the device.

    In a CPU run, the machine's rate is divided among its ranks.
    """
    rate = machine_rate(config.run.device, config.learner.dtype)
    if rate is None or config.run.device == "cuda":
        return rate
    nodes = 1 if config.run.launcher == "local" else len(fewest_nodes(config))
    return rate * nodes / devices_of(config)


def machine_rate(device: str, dtype: str) -> float | None:
    """Measure the FLOPs a second of one GPU, or of all cores.

    Return None if that fails. The measurement runs in a process of its own, which gives the GPU's
    memory back.
    """
    command = [sys.executable, "-P", __file__, device, dtype]
    environment = os.environ | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    try:
        return float(subprocess.check_output(command, env=environment, timeout=TIMEOUT_S))
    except (subprocess.SubprocessError, ValueError):
        return None


def _best_rate(device: str, dtype: str) -> float:
    import torch

    size, seconds = SIZES[device], list[float]()
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
    product = matrix @ matrix
    while len(seconds) < REPEATS and sum(seconds) < SECONDS:
        began = time.perf_counter()
        torch.mm(matrix, matrix, out=product)[0, 0].item()  # reading waits for a GPU
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


if __name__ == "__main__":
    import torch

    if sys.argv[1] == "cpu" or torch.cuda.is_available():
        print(_best_rate(*sys.argv[1:]))
