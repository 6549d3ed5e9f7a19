"""The embedded engine beside `generate`, and the learner beside transformers + AdamW.

Each side has the whole machine in turn. Rewards are random, so every response gets a pass.
"""

import argparse
import gc
import itertools
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from asyncrl import load_config
from asyncrl.algo.advantages import grpo
from asyncrl.launch.preflight import CheckedRun, preflight
from asyncrl.learner.setup import form_layout, join_ranks, prepare_megatron
from asyncrl.models.source import save_model_files
from asyncrl.rollout.engines.embedded import EmbeddedEngine
from asyncrl.rollout.engines.interface import Request
from asyncrl.tasks.data import arithmetic
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory

Batch = list[Group]


class Rates(NamedTuple):
    """Response tokens a second."""

    engine: float
    generate: float
    learner: float
    adamw: float
    gap: float  # between the engine's log-probabilities and the learner's


def compare(checked: CheckedRun, batches: list[list[list[int]]], micro_batches: list[int]) -> Rates:
    """A batch is a list of prompts. The first is for warming up."""
    with tempfile.TemporaryDirectory() as scratch:
        engine, sampled = time_engine(checked, batches, Path(scratch))
        generate = time_generate(checked, batches)
        adamw = max(time_adamw(checked, sampled, size) for size in micro_batches)
        learner, gap = time_learner(checked, sampled, Path(scratch))
    return Rates(engine, generate, learner, adamw, gap)


def show(rates: Rates) -> None:
    print(f"{'tokens/s':<10}{'asyncrl':>10}{'transformers':>14}{'ratio':>8}")
    for name, ours, theirs in (("sampling", *rates[:2]), ("training", *rates[2:4])):
        print(f"{name:<10}{ours:>10,.0f}{theirs:>14,.0f}{ours / theirs:>7.2f}x")
    print(f"The engine's and the learner's log-probabilities differ by {rates.gap:.1e} on average.")


def rate_of(work: Callable[..., int], batches: list) -> float:
    """`work` returns its tokens."""
    gc.collect()  # the side before has had its turn
    work(batches[0])
    wait_for_device()
    began = time.monotonic()
    tokens = sum(work(batch) for batch in batches[1:])
    wait_for_device()
    return tokens / (time.monotonic() - began)


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def tokens_in(batch: Batch) -> int:
    return sum(len(response.tokens) for group in batch for response in group.trajectories)


def time_engine(
    checked: CheckedRun, batches: list, scratch: Path, timer: Callable = rate_of
) -> tuple[float, list[Batch]]:
    save_model_files(checked.source, scratch / "files")
    engine = EmbeddedEngine(checked.config, checked.model, scratch / "files", seed=0)
    engine.load(Path(checked.model.weights), 0)
    rollout, size = checked.config.rollout, checked.config.batch.samples_per_prompt
    numbers, chance, sampled = itertools.count(), random.Random(0), []

    def sample(prompts: list[list[int]]) -> int:
        batch, running = [], {}
        for row, prompt in enumerate(prompts):
            advantages = grpo([chance.random() for _ in range(size)])
            responses = [Trajectory(advantage=advantage) for advantage in advantages]
            batch.append(Group(row, 0, 0, Prompt("", row, Ints(prompt), "{}"), responses))
            for response in responses:
                running[number := next(numbers)] = response
                engine.submit(
                    Request(number, list(prompt), rollout.max_new_tokens, rollout.temperature)
                )
        while running:
            for output in engine.poll():
                running[output.id].extend(output.tokens, output.logprobs, 0)
                if output.finish:
                    running.pop(output.id).finish = output.finish
        sampled.append(batch)
        return tokens_in(batch)

    return timer(sample, batches), sampled


def time_learner(
    checked: CheckedRun, batches: list[Batch], scratch: Path, timer: Callable = rate_of
) -> tuple[float, float]:
    prepare_megatron(checked.config.run.device)
    from asyncrl.learner.trainer import Trainer

    join_ranks(checked.config, 0, f"file://{scratch}/rendezvous")
    form_layout(checked.config)
    trainer = Trainer(checked.config, checked.model.architecture, Path(checked.model.weights))
    results = []

    def train(batch: Batch) -> int:
        trainer.accumulate(batch)
        results.append(trainer.close_step())
        assert not results[-1].skipped
        return tokens_in(batch)

    rate = timer(train, batches)
    torch.distributed.destroy_process_group()
    return rate, results[0].metrics["mismatch/abs_logprob_gap"]


def plain_model(checked: CheckedRun, dtype: str) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(checked.model.weights, dtype=getattr(torch, dtype))
    return model.to(checked.config.run.device)


def padded(
    rows: list, device: str, side: str, dtype: torch.dtype = torch.long
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and a mask of those that are not padding."""
    tensors = [torch.tensor(list(row), dtype=dtype) for row in rows]
    ones = [torch.ones(len(row), dtype=torch.long) for row in rows]
    values, mask = (
        torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side=side).to(device)
        for each in (tensors, ones)
    )
    return values, mask


def time_generate(checked: CheckedRun, batches: list) -> float:
    config, stops = checked.config, checked.model.stop_tokens
    model = plain_model(checked, config.rollout.dtype).eval()

    @torch.inference_mode()
    def sample(prompts: list[list[int]]) -> int:
        ids, mask = padded(prompts, config.run.device, "left")
        output = model.generate(
            ids,
            attention_mask=mask,
            do_sample=True,
            temperature=config.rollout.temperature,
            top_k=0,
            top_p=1.0,
            num_return_sequences=config.batch.samples_per_prompt,
            max_new_tokens=config.rollout.max_new_tokens,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )[:, ids.shape[1] :]
        is_stop = torch.isin(output, output.new_tensor(stops)).long()
        return int((is_stop.cumsum(dim=1) - is_stop == 0).sum())

    return rate_of(sample, batches)


def time_adamw(checked: CheckedRun, batches: list[Batch], micro_batch: int) -> float:
    """Padded micro-batches, logits for the responses alone, and a fused optimizer."""
    config, device = checked.config, checked.config.run.device
    model = plain_model(checked, config.learner.dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), config.learner.lr, fused=True)

    def loss_of(pairs: list[tuple[Ints, Trajectory]]) -> torch.Tensor:
        prompts, prompt_mask = padded([prompt for prompt, _ in pairs], device, "left")
        tokens, mask = padded([response.tokens for _, response in pairs], device, "right")
        sampler, _ = padded([x.logprobs for _, x in pairs], device, "right", torch.float32)
        advantages = sampler.new_tensor([[response.advantage] for _, response in pairs])
        logits = model(
            torch.cat([prompts, tokens[:, :-1]], dim=1),
            attention_mask=torch.cat([prompt_mask, mask[:, :-1]], dim=1),
            logits_to_keep=tokens.shape[1],
            use_cache=False,
        ).logits
        logprobs = (logits.float() / config.rollout.temperature).log_softmax(dim=2)
        logprobs = logprobs.gather(2, tokens[..., None])[..., 0]
        ratios = (logprobs.detach() - sampler).exp().clamp(max=2.0)
        return -(ratios * advantages * logprobs * mask).sum()

    def train(batch: Batch) -> int:
        pairs = [(group.prompt.tokens, x) for group in batch for x in group.trajectories]
        for start in range(0, len(pairs), micro_batch):
            (loss_of(pairs[start : start + micro_batch]) / tokens_in(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.learner.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return tokens_in(batch)

    return rate_of(train, batches)


def quickstart_batches(checked: CheckedRun, count: int) -> list[list[list[int]]]:
    size = checked.config.batch.prompts
    prompts = [
        checked.source.tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True
        )["input_ids"]
        for row in random.Random(0).sample(arithmetic.rows(held_out=False), count * size)
    ]
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=3, help="that are timed")
    parser.add_argument("--layers", choices=["megatron", "transformers"], default="megatron")
    options = parser.parse_args()
    settings = ["run.device=cpu", "eval.every_steps=0", f"learner.layers={options.layers}"]
    checked = preflight(load_config(None, settings))
    show(compare(checked, quickstart_batches(checked, options.batches + 1), micro_batches=[8, 32]))


if __name__ == "__main__":
    main()
