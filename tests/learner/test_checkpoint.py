"""These tests check what a checkpoint costs a rank, and that the first release's still load."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.learner import on_ranks
from tests.learner.common import (
    DISTRIBUTED_OPTIMIZER,
    DP2,
    EP2,
    PP2,
    TP2,
    assert_matches_reference,
    make_step,
)
from tests.support import reference
from tests.support.tiny import make_model

# Written by commit ca543ab in bfloat16, after two steps. The last two ran on the emulated GPU.
STORED = Path(__file__).parents[1] / "stored" / "format-1-learners"
STORED_SHAPE = {"hidden_size": 16, "head_dim": 8, "num_hidden_layers": 1, "num_experts": 2}
DP4 = "learner.data_parallel=4"


@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 1)], ids=str)
def test_any_run_of_elements_is_at_most_three_boxes(train, models, shape):
    (found,) = train.each(on_ranks.boxes_in, models["qwen3"], [], shape)
    for (start, stop), boxes in found.items():
        assert [x for _, elements in boxes for x in elements] == list(range(start, stop))
        assert len(boxes) <= 3
        assert all(first == elements[0] for first, elements in boxes)


@pytest.mark.slow
def test_a_rank_copies_only_its_share(train, models, tmp_path):
    folder, settings = models["qwen2"], [DISTRIBUTED_OPTIMIZER, "learner.dtype=bfloat16"]
    (alone,) = train.each(on_ranks.bytes_copied_for_a_save, folder, settings, tmp_path / "1")
    shares = train.each(on_ranks.bytes_copied_for_a_save, folder, [*settings, DP4], tmp_path / "4")
    assert alone == sum(shares) == 14 * reference.load(folder).num_parameters()
    assert max(shares) < 0.26 * alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "after"), [("mistral", [TP2, PP2]), ("raw-moe", [TP2, PP2, EP2])]
)
def test_four_shares_resume_under_another_tp_and_pp(train, models, tmp_path, family, after):
    steps = [make_step(1), make_step(2)]
    results = train(models[family], [DP4, DISTRIBUTED_OPTIMIZER], steps[:1], save=tmp_path)
    results += train(models[family], [*after, DISTRIBUTED_OPTIMIZER], steps[1:], load=tmp_path)
    assert_matches_reference(models[family], steps, results, compare_gradients=False)


@pytest.mark.parametrize(
    ("boxes", "is_refused"), [([(0, 1), (1, 3)], False), ([(0, 3)], True), ([(0, 4), (2, 2)], True)]
)
def test_pieces_must_fill_their_tensor(train, models, tmp_path, boxes, is_refused):
    on_each = train.each(on_ranks.refuses_to_save, models["qwen3"], [DP2], tmp_path, boxes)
    assert on_each == [is_refused] * 2


def whole_tensors(folder):
    """Read a checkpoint with torch alone, and drop from its names what Megatron varies."""
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(about.size, dtype=about.properties.dtype)
        for name, about in stored.items()
        if hasattr(about, "size")
    }
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    dcp.load(tensors, checkpoint_id=folder, planner=planner, no_dist=True)
    varying = r"^chained_\d\.|fp32_|pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_"
    return {re.sub(varying, "", name): tensor for name, tensor in tensors.items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("megatron-0.16-plain", [TP2]),
        ("megatron-0.16-offload", [TP2, EP2, DISTRIBUTED_OPTIMIZER]),
        ("megatron-0.19-engine-offload", [DP2, DISTRIBUTED_OPTIMIZER]),
    ],
)
def test_a_checkpoint_of_the_first_release_loads_whole(train, tmp_path, name, layout):
    model = make_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=8, **STORED_SHAPE)
    again = tmp_path / "again"
    train(model, [*layout, "learner.dtype=bfloat16"], [], load=STORED / name, save=again)
    stored = whole_tensors(STORED / name)
    assert sum("exp_avg_sq" in key for key in stored) == len(stored) / 4
    assert reference.largest_difference(whole_tensors(again), stored) == 0
    assert torch.load(again / "common.pt") == {"updates": 2}


@pytest.mark.slow
def test_a_checkpoint_of_another_model_is_refused(train, models):
    with pytest.raises(AssertionError, match=r"RunError: The checkpoint's .* has the shape"):
        train(models["moe"], ["learner.dtype=bfloat16"], [], load=STORED / "megatron-0.16-plain")
