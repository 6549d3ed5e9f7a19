"""Host memory that a rank takes to save a checkpoint, with the distributed optimizer."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.logits_memory import status_bytes
from tests.support.tiny import make_model

SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "vocab_size": 4096}


def measure(folder: Path, ranks: int, rank: int) -> int:
    import torch

    from asyncrl import load_config
    from asyncrl.launch.preflight.resolve import resolve_device
    from asyncrl.learner.setup import form_layout, join_ranks, prepare_megatron
    from asyncrl.models.source import open_architecture
    from asyncrl.trajectory import Group, Ints, Prompt, Trajectory

    settings = [f"model.path={folder}", f"learner.data_parallel={ranks}", "learner.dtype=bfloat16"]
    config = load_config(None, [*settings, "learner.megatron_args.use_distributed_optimizer=true"])
    resolve_device(config, has_gpus=False)
    prepare_megatron("cpu")
    from asyncrl.learner.checkpoint import BackgroundSaver
    from asyncrl.learner.trainer import Trainer

    join_ranks(config, rank, f"file://{folder}/rendezvous-{ranks}")
    form_layout(config)
    trainer = Trainer(config, open_architecture(config.model), folder)
    response = Trajectory(advantage=1.0)
    response.extend([5, 6], [-8.0] * 2, version=0)
    trainer.accumulate([Group(0, 0, 0, Prompt("", 0, Ints([3]), "{}"), [response])])
    trainer.close_step()
    saver = BackgroundSaver(torch.distributed.new_group(backend="gloo"))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = status_bytes("VmRSS")
    saver.start(trainer, folder / f"checkpoint-{ranks}")
    saver.is_done(wait=True)
    torch.distributed.barrier()
    return status_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=3, help="a rank, which needs a process to itself")
    if one := parser.parse_args().one:
        print(measure(Path(one[0]), int(one[1]), int(one[2])))
        return
    # Freed memory goes back to the system, so that a save cannot hide in what a step has left.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    print("| Layout | The checkpoint | Peak growth of each rank's resident memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder), **SHAPE)
        for ranks in (1, 4):
            command = [sys.executable, "-m", __spec__.name, "--one", folder, str(ranks)]
            processes = [
                subprocess.Popen([*command, str(rank)], env=environment, stdout=subprocess.PIPE)
                for rank in range(ranks)
            ]
            peaks = [int(process.communicate()[0].split()[-1]) for process in processes]
            size = sum(x.stat().st_size for x in Path(folder).glob(f"checkpoint-{ranks}/*"))
            growth = ", ".join(f"{peak / 1e6:,.0f}" for peak in peaks)
            print(f"| DP{ranks} | {size / 1e6:,.0f} MB | {growth} MB |")


if __name__ == "__main__":
    main()
