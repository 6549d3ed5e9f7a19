"""This script checks one GPU. It needs no network, Ray, SGLang or Transformer Engine.

It runs the tests marked `gpu`. Then it times the embedded engine and the learner in bfloat16 beside
plain transformers, on a random model of Qwen3-0.6B's shape.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from asyncrl import load_config
from asyncrl.launch.preflight import preflight
from benchmarks.versus_transformers import compare, show
from tests.support.tiny import SPECIAL, make_model

QWEN3_0_6B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
LARGEST_GAP = 0.05  # in log-probability; rounding to bfloat16 stays well below it
TESTS_TIMEOUT_S = 240


def run_tests() -> int:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py"]
    root = Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, timeout=TESTS_TIMEOUT_S).returncode


def measure(scratch: Path, on_gpu: bool) -> float:
    """Print the timings, and return the gap between engine's and learner's log-probabilities."""
    prompts, prompt_tokens, new_tokens = (8, 256, 256) if on_gpu else (2, 16, 8)
    model = make_model(scratch / "model", **QWEN3_0_6B if on_gpu else {})
    (scratch / "data.jsonl").write_text(json.dumps({"prompt": "w0", "answer": "0"}))
    settings = [
        f"model.path={model}",
        f"data.train={scratch / 'data.jsonl'}",
        "reward.fn=exact",
        f"run.device={'cuda' if on_gpu else 'cpu'}",
        f"batch.prompts={prompts}",
        f"rollout={{dtype: bfloat16, max_new_tokens: {new_tokens}}}",
        "learner={dtype: bfloat16, kernels: torch}",
    ]
    checked = preflight(load_config(None, settings))
    chance, tokens = random.Random(0), range(len(SPECIAL), checked.model.architecture.vocab_size)
    batches = [[chance.choices(tokens, k=prompt_tokens) for _ in range(prompts)] for _ in range(3)]
    print(f"{prompts} prompts of {prompt_tokens} tokens x 8 responses of up to {new_tokens}:")
    rates = compare(checked, batches, micro_batches=[8, 16])
    show(rates)
    return rates.gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="a tiny model on the CPU, as a check")
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU. --cpu runs the same steps on a tiny model.")
    os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for the tests
    began = time.monotonic()
    failed = run_tests()
    print("On the CPU: not GPU figures." if options.cpu else torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        gap = measure(Path(scratch), on_gpu=not options.cpu)
    print(f"That took {time.monotonic() - began:.0f} s.")
    if failed or not gap < LARGEST_GAP:
        sys.exit("The tests failed." if failed else "The engine and the learner disagree.")


if __name__ == "__main__":
    main()
