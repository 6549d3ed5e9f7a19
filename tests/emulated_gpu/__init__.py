"""An emulated GPU: `run.device=cuda` on a CPU, with real numbers and without `cpu_compat`.

It catches tensors on the wrong device, and counts waits for the device and attention calls. It
proves nothing about real kernels, streams, NCCL or speed.

A process gets it from `environment()`, which the processes that it starts inherit.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
GPUS, WITH_ENGINE, BROKEN = "EMULATED_GPUS", "EMULATED_TRANSFORMER_ENGINE", "EMULATED_BROKEN"


def environment(gpus=1, transformer_engine=False, megatron=None):
    """`megatron` is the folder of another Megatron than the installed one."""
    from tests.conftest import from_test_script

    packages = Path(from_test_script("ASYNCRL_TEST_GPU_PACKAGES"))
    folders = [Path(__file__).with_name("startup"), ROOT, megatron, packages / "triton"]
    folders += [packages / "engine"] if transformer_engine else []
    return {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        GPUS: str(gpus),
        WITH_ENGINE: "1" if transformer_engine else "",
        "TRITON_INTERPRET": "1",  # our own Triton kernels really run, on numpy
        "TORCH_COMPILE_DISABLE": "1",
    }
