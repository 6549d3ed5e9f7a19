"""These tests compare the learner's LoRA with PEFT's."""

import copy

import pytest
from peft import PeftModel

from asyncrl.config.schema import ModelSettings
from asyncrl.models.source import open_source, save_model_files
from tests.learner.common import (
    DISTRIBUTED_OPTIMIZER,
    DP2,
    EP2,
    PP2,
    RECOMPUTE,
    SEQUENCE_PARALLEL,
    TP2,
    follow_with_peft,
    make_step,
)
from tests.support import reference

LORA = "lora={rank: 4, alpha: 64}"


def merged(adapted):
    """Return the weights of a PEFT model with its adapter merged in."""
    return reference.weights_of(copy.deepcopy(adapted).merge_and_unload())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "first", "then"),
    [
        ("qwen2", [TP2], [PP2, *RECOMPUTE]),
        ("qwen3", [PP2], [TP2, SEQUENCE_PARALLEL]),
        ("llama", [DP2, DISTRIBUTED_OPTIMIZER], [TP2, DISTRIBUTED_OPTIMIZER]),
        ("moe", [TP2, EP2], []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_trains_resumes_merges_and_exports_as_peft_does(
    train, models, tmp_path, family, first, then
):
    folder, steps = models[family], [make_step(seed) for seed in range(4)]
    save_model_files(open_source(ModelSettings(path=str(folder))), tmp_path / "model_files")
    train(folder, [LORA], [], export=tmp_path / "start")
    results = train(folder, [LORA, *first], steps[:2], save=tmp_path / "saved")
    options = {"load": tmp_path / "saved", "export": tmp_path / "end"}
    results += train(folder, [LORA, *then], steps[2:], **options)

    def load(name):
        adapter = tmp_path / name / "adapter"
        return PeftModel.from_pretrained(reference.load(folder), adapter, is_trainable=True).eval()

    model = load("start")
    for ours in follow_with_peft(model, steps, results):
        assert reference.largest_difference(ours["weights"], merged(model)) < 2e-5
    assert reference.largest_difference(merged(load("end")), merged(model)) < 2e-5
    assert reference.largest_difference(merged(load("start")), merged(model)) > 1e-2
