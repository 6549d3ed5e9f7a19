"""Whole commands with `run.device=cuda`, on the emulated GPU."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import emulated_gpu
from tests.conftest import assert_sound, command, finish, from_test_script
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.cluster import wait_until
from tests.support.tiny import make_model

pytestmark = [pytest.mark.emulated_gpu, pytest.mark.slow]

ROWS = 10
GSM8K = Path(__file__).parents[2] / "shared" / "data" / "gsm8k" / "train.jsonl"
# A random model gets no answer right, and so needs a second reward to have any gradient.
REWARD = "def lower(solution_str):\n    return sum(map(str.islower, solution_str)) / 50\n"


def gsm8k_rows():
    """The real ones where they are at hand. They are not ours to ship, so else some like them."""
    if GSM8K.exists():
        return [json.loads(line) for line in GSM8K.read_text().splitlines()[:ROWS]]
    return [
        {
            "question": f"A shelf holds {n} boxes of 6 Pens. " + "How many pens is that? " * n,
            "answer": f"It holds {n} * 6 = <<{n}*6={6 * n}>>{6 * n} pens.\n#### {6 * n}",
        }
        for n in range(1, ROWS + 1)
    ]


def test_a_run_on_gsm8k_in_bfloat16(start, tmp_path):
    rows = gsm8k_rows()
    (tmp_path / "gsm8k.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "reward.py").write_text(REWARD)
    words = sorted({word for row in rows for word in row["question"].split()})
    model = make_model(tmp_path / "model", known=words)
    settings = [f"model.path={model}", f"data.train={tmp_path / 'gsm8k.jsonl'}", "run.device=cuda"]
    settings += [f"reward.fn=[math, {{fn: '{tmp_path}/reward.py:lower'}}]", "run.steps=3"]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))  # as on many login nodes
    run = start(*settings, "learner.lr=1e-4", environment=emulated_gpu.environment())
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    ready = wait_until(lambda: [x["pid"] for x in run.status().get("roles", []) if x["ready"]])
    assert psutil.Process(ready[0]).rlimit(resource.RLIMIT_NOFILE)[0] == min(limits[1], 2**16)
    finish(run)
    assert run.output.count("bfloat16 on cuda") == 2
    assert "turned off" not in run.output
    assert_sound(run.folder, ROWS)
    metrics = read_jsonl(run.folder / "metrics.jsonl")
    assert all(0 < row["mismatch/abs_logprob_gap"] < 0.1 for row in metrics)
    assert metrics[0]["mismatch/gap_at_lag_0"] < 0.03
    _, norms = reference.replay(model, read_samples(run.folder), lr=1e-4)
    assert [row["grad_norm"] for row in metrics] == pytest.approx(norms, rel=0.05)


def doctor(tmp_path, monkeypatch, environment, *settings):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    result = command("doctor", *settings, "run.device=cuda", f"run.dir={tmp_path}", "--json")
    return result.returncode, {
        check["name"]: check for check in json.loads(result.stdout)["checks"]
    }


def test_the_doctor_names_a_fast_path_that_is_off_and_all_else_passes(task, tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", "qwen3_moe", hidden_size=128, num_hidden_layers=3)
    environment = emulated_gpu.environment(1, True, from_test_script("ASYNCRL_TEST_MEGATRON"))
    environment[emulated_gpu.BROKEN] = "misaligned"
    code, checks = doctor(tmp_path, monkeypatch, environment, *task, f"model.path={model}")
    assert (code, [name for name in checks if not checks[name]["ok"]]) == (1, ["fast paths"])
    for role in ("the learner", "the embedded engine"):
        assert f"attention is turned off in {role}" in checks["fast paths"]["detail"]
    assert "emulated GPU" in checks["devices"]["detail"]
    assert "transformer_engine layers" in checks["train"]["detail"]
    assert {"GPU memory", "publish", "resume", "export"} < checks.keys()


@pytest.mark.extended
def test_the_doctor_passes_on_several_gpus(task, tmp_path, monkeypatch):
    layout = ["learner.tensor_parallel=2", "learner.megatron_args.use_distributed_optimizer=true"]
    code, checks = doctor(tmp_path, monkeypatch, emulated_gpu.environment(3), *task, *layout)
    assert code == 0, checks
    assert "All 3" in checks["devices"]["detail"]


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from asyncrl.learner import head_kernels as head

types = {"row_starts": "*i64", "columns": "*i64", "WIDTH": "constexpr", "BLOCK": "constexpr"}
for kernel, out in ((head._moments, "*fp32"), (head._logits_gradient, "*bf16")):
    signature = {name: (types | {"out": out}).get(name, "*fp32") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {"WIDTH": 151936, "BLOCK": head.BLOCK})
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": head.WARPS})
    print(len(built.asm["cubin"]))
"""


def test_the_heads_kernels_compile_for_an_h100(tmp_path):
    """With Triton's real compiler, which needs no GPU. The machine code is never run."""
    triton = Path(from_test_script("ASYNCRL_TEST_GPU_PACKAGES")) / "triton"
    environment = os.environ | {"PYTHONPATH": str(triton), "TRITON_CACHE_DIR": str(tmp_path)}
    sizes = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment).split()
    assert [int(size) > 1000 for size in sizes] == [True, True]
