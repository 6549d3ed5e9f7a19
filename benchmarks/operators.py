"""Where the engine's and the learner's time goes on the quickstart's batch, each on one core."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from asyncrl import load_config
from asyncrl.launch.preflight import preflight
from asyncrl.models.architecture import tensor_shapes
from asyncrl.rollout.engines.cpu_linear import PackedLinear
from benchmarks.versus_transformers import quickstart_batches, time_engine, time_learner

PRODUCTS = ("aten::mm", "aten::addmm_", "mkldnn::_linear_pointwise")


def profile(work: Callable[..., int], batches: list) -> float:
    work(batches[0])
    with torch.profiler.profile() as profiler:
        began = time.monotonic()
        tokens = work(batches[1])
        seconds = time.monotonic() - began
    spent = {event.key: event.self_cpu_time_total / 1e6 for event in profiler.key_averages()}
    products = sum(spent.get(name, 0) for name in PRODUCTS)
    attention = sum(part for name, part in spent.items() if "attention" in name)
    print(
        f"{work.__name__}: {tokens} tokens in {seconds:.2f} s; matrix products "
        f"{products / seconds:.0%}, attention {attention / seconds:.0%}"
    )
    return tokens / seconds


def show_decode_limit(weights: list[torch.Tensor]) -> None:
    """A decode step's products alone, as the engine makes them."""
    layers = [(PackedLinear(None), weight.shape[1]) for weight in weights]
    for (layer, _), weight in zip(layers, weights, strict=True):
        layer.load(weight)
    for rows in (1, 16, 32, 64, 1024):
        inputs, seconds = {width: torch.randn(rows, width) for _, width in layers}, []
        for _ in range(3):
            began = time.monotonic()
            for layer, width in layers:
                layer(inputs[width])
            seconds.append(time.monotonic() - began)
        rate = 2 * rows * sum(map(torch.numel, weights)) / min(seconds)
        print(f"{rows} rows: {min(seconds) * 1e3:.0f} ms, {rate / 1e9:.0f} GFLOP/s")


def main() -> None:
    torch.set_num_threads(1)
    checked = preflight(load_config(None, ["run.device=cpu", "eval.every_steps=0"]))
    shapes = tensor_shapes(checked.model.architecture).values()
    show_decode_limit([torch.randn(shape) for shape in shapes if len(shape) == 2])
    with tempfile.TemporaryDirectory() as scratch:
        _, sampled = time_engine(checked, quickstart_batches(checked, 2), Path(scratch), profile)
        time_learner(checked, sampled, Path(scratch), profile)


if __name__ == "__main__":
    main()
