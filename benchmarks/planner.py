"""The planner's figures. `accuracy` trains; the others only simulate."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from asyncrl import load_config
from asyncrl.commands.plan.costs import GPUS, Costs, estimate_costs
from asyncrl.commands.plan.fit import fit_costs
from asyncrl.commands.plan.outcome import Choice
from asyncrl.commands.plan.search import gpu_splits
from asyncrl.commands.plan.simulate import simulate
from asyncrl.commands.plan.workload import draw_workload
from asyncrl.models.architecture import Architecture
from asyncrl.records.folder import RunFolder
from tests.support.audit import read_jsonl
from tests.support.tiny import make_model, make_task
from tests.test_slurm_script import SHAPES, model_without_weights

# Quantiles of the lengths in two public runs (Zhou-jiecheng/PolyTrace): DAPO with Qwen2.5-32B, and
# DeepCoder-14B.
HEAVY_TAIL = "p10=169,p25=296,p50=466,p75=695,p90=1039,p99=2711,p99.9=5854,max=10112,between=0.17"
CAPPED = "p10=2154,p25=4490,p50=9900,p75=14290,p90=16000,max=16000,between=0.93"
RECIPE_LENGTHS = {  # these are assumed
    "qwen2.5-1.5b-8gpu": "p10=150,p50=280,p90=480,p99=800",
    "qwen2.5-math-7b-64gpu": "p10=400,p50=900,p90=2000,p99=6000",
    "qwen3-30b-a3b-128gpu": "p10=600,p50=2000,p90=6000",
    "qwen3.5-35b-a3b-64gpu": "p10=600,p50=2000,p90=6000",
}
PLAIN_COSTS = Costs(7e-3, 35e-6, 19e-9, 1 / 9500)  # with no prefill, and updates that are free
RULES = ("wait", "split", "drop", "allow")
ASYNCRL = [sys.executable, "-m", "asyncrl"]
QWEN3_30B = Architecture(
    "qwen3_moe", 48, 2048, 768, 32, 4, 128, 151936, 40960, 1e-6, 1e6, False, None, 128, 8
)


def rules() -> None:
    """The four rules at max_lag 4 on 32 GPUs, each on its best split."""
    config = load_config(
        None, ["batch.prompts=64", "rollout={max_new_tokens: 16000, max_running: 256}"]
    )
    print("| Lengths | Rule | Split | Throughput | Greatest lag | Wasted | Lost | Length |")
    for name, lengths, prompt in (("heavy tail", HEAVY_TAIL, 161), ("capped", CAPPED, 485)):
        workload, best = draw_workload(config, lengths, prompt), {}
        for rule in RULES:
            choices = [Choice(*split, 4, rule, lead=4) for split in gpu_splits(config, 32)]
            outcomes = [simulate(config, PLAIN_COSTS, workload, x, steps=150) for x in choices]
            best[rule] = max(outcomes, key=lambda outcome: outcome.tokens_per_s)
        for rule, x in best.items():
            print(
                f"| {name} | `{rule}` | {x.choice.replicas}:{x.choice.data_parallel} "
                f"| {x.tokens_per_s / best['allow'].tokens_per_s:.2f} | {len(x.lags) - 1} "
                f"| {x.tokens_wasted:.0%} | {x.prompts_lost:.0%} | {x.length_ratio:.2f} |"
            )


def verl() -> None:
    """The set-up of the table in verl's docs/advance/v1_async_trainer.md, as far as it is given."""
    settings = [
        "batch={prompts: 16, samples_per_prompt: 8}",
        "rollout={tensor_parallel: 4, max_new_tokens: 32768, max_running: 256}",
        "learner={tensor_parallel: 2, pipeline_parallel: 2, context_parallel: 2}",
        "learner.expert_parallel=4",
        "learner.micro_batch_tokens=34816",
        "learner.megatron_args.recompute_granularity=full",
        "algo={loss: ppo, proximal: published}",
        "staleness={publish_every: 4, max_lag: 7}",
    ]
    config = load_config(None, settings)
    workload = draw_workload(config, "p10=3200,p50=10500,p90=27000,between=0.8", 2048)
    print("mean length", statistics.mean(n for shape in workload for n in shape.lengths))
    for gpu in ("h100", "h20"):
        costs = estimate_costs(config, QWEN3_30B, GPUS[gpu])
        choices = [Choice(8, 4, 3, "wait", colocated=True), Choice(4, 2, 7, "allow", lead=7)]
        choices += [Choice(4, 2, 31, "drop", lead=31), Choice(2, 2, 31, "drop", lead=31)]
        outcomes = [simulate(config, costs, workload, choice, steps=200) for choice in choices]
        for outcome in outcomes:
            ratio = outcome.tokens_per_s / outcomes[0].tokens_per_s
            print(f"{gpu} {outcome.choice}: {outcome.tokens_per_s:,.0f} tokens/s, {ratio:.2f}x")


def scale() -> None:
    """The whole command for 1,024 GPUs, on the 128-GPU recipe with four times its batch."""
    from transformers import Qwen3MoeConfig

    recipe = Path(__file__).parents[1] / "configs" / "qwen3-30b-a3b-128gpu.yaml"
    with tempfile.TemporaryDirectory() as model:
        Qwen3MoeConfig(num_hidden_layers=48, head_dim=128).save_pretrained(model)
        for prompts in (128, 512):
            options = ["--gpus=1024", "--costs=h100", f"--lengths={HEAVY_TAIL}"]
            overrides = [f"model.path={model}", f"batch.prompts={prompts}"]
            began = time.monotonic()
            subprocess.run([*ASYNCRL, "plan", recipe, *overrides, *options], check=True)
            print(f"With {prompts} prompts a step, that took {time.monotonic() - began:.1f} s.")


def recipes() -> None:
    """Plan each recipe on H100s, to compare its own settings with the recommended ones."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = make_model(Path(scratch) / "tokenizer")
        for name, lengths in RECIPE_LENGTHS.items():
            model = model_without_weights(Path(scratch) / name, tokenizer, SHAPES[name])
            recipe = [Path(__file__).parents[1] / "configs" / f"{name}.yaml", f"model.path={model}"]
            print(f"\n{name}", flush=True)
            options = ["--costs=h100", f"--lengths={lengths}"]
            subprocess.run([*ASYNCRL, "plan", *recipe, *options], check=True)


def accuracy() -> None:
    """Fit on one real run, and predict others."""
    variants = [
        ["staleness.max_lag=1"],
        ["staleness.max_lag=0"],
        ["staleness.max_lag=4", "batch.prompts=2"],
        ["staleness.max_lag=3", "staleness.publish_every=2", "rollout.max_running=16"],
    ]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
        model = make_model(scratch / "wide", head_dim=64, initializer_range=0.01, **shape)
        base = [*make_task(scratch / "task"), f"model.path={model}", "run.steps=45"]
        base += ["batch.prompts=4", "rollout.max_new_tokens=128", "learner.lr=1e-7"]
        print("| Configuration | Step, measured | predicted | Mean lag, measured | predicted |")
        for number, variant in enumerate(variants):
            lead = variant[0].replace(
                "max_lag", "lead"
            )  # so that the planner has no say in the run
            settings = [*base, *variant, lead, f"run.dir={scratch / str(number)}"]
            subprocess.run([*ASYNCRL, "train", *settings], check=True, stdout=subprocess.DEVNULL)
            config, first = load_config(None, settings), RunFolder(scratch / "0")
            workload = draw_workload(config, str(first.root), 0)
            choice = Choice(1, 1, config.staleness.max_lag, "wait", config.staleness.lead)
            predicted = simulate(config, fit_costs(first), workload, choice)
            # Without the steps in which the queue fills, and those in which it drains.
            rows = read_jsonl(scratch / str(number) / "metrics.jsonl")[6:-5]
            step_s, lag = (statistics.mean(x[key] for x in rows) for key in ("step_s", "lag/mean"))
            print(
                f"| `{' '.join(variant)}` | {step_s:.3f} s | {predicted.step_s:.3f} s "
                f"({predicted.step_s / step_s - 1:+.0%}) | {lag:.2f} | {predicted.mean_lag:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rules, verl, scale, recipes, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
