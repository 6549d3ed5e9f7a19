"""In bfloat16, on a GPU if there is one. `benchmarks/gpu.py` runs these."""

import pytest
import torch

from asyncrl.rollout.engines.embedded import EmbeddedEngine
from tests.conftest import assert_sound, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.test_engines import PROMPT, prepare, sample

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = [f"run.device={DEVICE}", "rollout.dtype=bfloat16", "learner.dtype=bfloat16"]
SETTINGS.append("learner.kernels=torch")
ROUNDING = 0.03  # the mean gap in log-probability that 16 bits explain


def test_the_engine_samples_what_transformers_scores(task, task_folder, tmp_path):
    engine = EmbeddedEngine(*prepare(task, tmp_path, *SETTINGS), seed=0)
    engine.load(task_folder / "model", 0)
    jobs = [(PROMPT[: 3 + number % 3], 40, 1.0) for number in range(12)]
    model, gaps = reference.load(task_folder / "model"), []
    for (prompt, *_), response in zip(jobs, sample(engine, jobs), strict=True):
        exact = reference.logprobs_of(model, prompt, response.tokens).detach()
        gaps += (exact - torch.tensor(response.logprobs)).abs().tolist()
    assert 0 < sum(gaps) / len(gaps) < ROUNDING


def test_a_run_has_the_gradient_of_transformers_and_resumes(start, task_folder):
    settings = [*SETTINGS, "staleness.max_lag=0"]
    finish(start(*settings, "run.steps=2"))
    run = finish(start(*settings, "run.steps=4"))
    assert "resumes after step 2" in run.output
    assert_sound(run.folder)
    rows = read_jsonl(run.folder / "metrics.jsonl")
    assert max(row["mismatch/abs_logprob_gap"] or 0 for row in rows) < ROUNDING
    _, norms = reference.replay(task_folder / "model", read_samples(run.folder))
    assert [row["grad_norm"] for row in rows] == pytest.approx(norms, rel=0.05)
    before, after = (reference.load(x / "model") for x in (task_folder, run.folder))
    moved = reference.largest_difference(reference.weights_of(before), reference.weights_of(after))
    assert 1e-3 < moved < 2e-2
