"""Peak memory of the learner's pass over one response, with a vocabulary of 150,000 tokens."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.tiny import make_model

VOCABULARY = 150_000


def status_bytes(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder: Path, tokens: int, chunk_rows: int) -> int:
    from asyncrl import load_config
    from asyncrl.launch.preflight.resolve import resolve_device
    from asyncrl.learner.setup import form_layout, join_ranks, prepare_megatron
    from asyncrl.models.source import open_source
    from asyncrl.trajectory import Group, Ints, Prompt, Trajectory

    config = load_config(None, [f"model.path={folder}"])
    resolve_device(config, has_gpus=False)
    prepare_megatron("cpu")
    from asyncrl.learner import logprobs
    from asyncrl.learner.trainer import Trainer

    logprobs.CHUNK_ROWS = chunk_rows
    join_ranks(config, 0, f"file://{folder}/rendezvous-{tokens}-{chunk_rows}")
    form_layout(config)
    trainer = Trainer(config, open_source(config.model).architecture, folder)
    response = Trajectory(advantage=1.0)
    response.extend(range(1, tokens + 1), [-12.0] * tokens, version=0)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = status_bytes("VmRSS")
    trainer.accumulate([Group(0, 0, 0, Prompt("", 0, Ints([3]), "{}"), [response])])
    return status_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=3, help="a measurement, which needs a process to itself")
    if one := parser.parse_args().one:
        print(measure(Path(one[0]), int(one[1]), int(one[2])))
        return
    print("| Tokens | All their logits | Peak, in chunks of 1,024 | Peak, in chunks of 256 |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        make_model(Path(folder), vocab_size=VOCABULARY, max_position_embeddings=16384)
        for tokens in (1000, 10_000):
            sizes = [tokens * VOCABULARY * 4]
            for rows in (1024, 256):
                command = [sys.executable, "-m", __spec__.name, "--one", folder, tokens, rows]
                sizes.append(int(subprocess.check_output(list(map(str, command))).split()[-1]))
            print(f"| {tokens:,} | " + " | ".join(f"{size / 1e9:.2f} GB" for size in sizes) + " |")


if __name__ == "__main__":
    main()
