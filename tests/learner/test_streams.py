"""In any layout, a loss in the real learner sees the streams and the groups that it needs."""

import numpy as np
import pytest
import torch

from asyncrl.config.algo import LossNeeds
from asyncrl.records.samples import read_groups, write_samples
from asyncrl.wire.codec import pack
from tests.learner.common import CP2, DP2, PP2, TP2, as_samples, make_step
from tests.learner.test_routing import give_routes
from tests.made_up import LOSSES_FILE, made_up_streams_visible
from tests.made_up.on_ranks import train_and_watch
from tests.made_up.rollouts import fingerprints, new_queue, run_replica
from tests.support import reference

# None of this depends on Megatron's version.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("train", ["installed"], indirect=True, scope="package"),
]

WATCHED = f"algo.loss={LOSSES_FILE}:policy_gradient"
# The first four answer one prompt and start alike, and the last fills a micro-batch.
SCRIPTS = [[20, 21, 22], [20, 21], [20, 21, 23, 24], [20], [9, 8], [9, 7], [5], range(10, 47)]


def split_by(batches, key):
    """Split what the loss saw into its responses or its groups."""
    return [
        {name: values[batch[key] == number] for name, values in batch.items()}
        for batch in batches
        for number in range(batch[key].max() + 1)
    ]


def gradients_of(by_rank):
    return {
        name: torch.tensor(gradient)
        for (step,), _ in by_rank
        for name, gradient in step["gradients"].items()
    }


@pytest.mark.parametrize("layout", [[], [TP2], [PP2], [CP2], [DP2]], ids=str)
def test_a_stream_in_one_file_goes_from_the_rollouter_to_the_loss(train, models, tmp_path, layout):
    settings = [WATCHED, "batch={prompts: 2, samples_per_prompt: 4}", "run.steps=1", *layout]
    config, path = train.config_of(models["qwen3"], settings), tmp_path / "step.parquet"
    with made_up_streams_visible():
        queue = new_queue(config)
        run_replica(config, queue, SCRIPTS)
        sampled = queue.hand_out()
        sampled[1].trajectories[-1].observations.append((3, 9))
        write_samples(path, 1, sampled)
        groups = read_groups(path)

    expected = []
    for script in map(list, SCRIPTS):
        places = [place for place in range(len(script)) if len(script) < 9 or not 3 <= place < 9]
        expected.append(([script[x] for x in places], [fingerprints(script)[x] for x in places]))
    by_rank = train.each(train_and_watch, models["qwen3"], settings, pack([[groups]]))
    seen = split_by([batch for _, batches in by_rank for batch in batches], "responses")
    copies = config.learner.tensor_parallel * config.learner.context_parallel  # of the loss
    found = [(response["ids"].tolist(), response["fingerprint"].tolist()) for response in seen]
    assert sorted(found) == sorted(expected * copies)


@pytest.mark.parametrize("layout", [[PP2], [CP2]], ids=str)
def test_a_loss_sees_the_routes_and_a_reference_that_it_declares(train, models, layout):
    rounds = [make_step(1)[0][:1]]
    routes = give_routes(rounds, known_tokens=20)
    settings = [WATCHED, "learner.replay_routing=true", *layout]
    declared = LossNeeds(streams=("routes", "reference_logprobs"))
    *_, (steps, batches) = train.each(
        train_and_watch, models["moe"], settings, pack([rounds, rounds]), declared
    )
    *_, (undeclared, _) = train.each(
        train_and_watch, models["moe"], settings, pack([rounds, rounds])
    )
    metrics, plain = steps[1]["result"][1], undeclared[1]["result"][1]
    assert metrics["kl/reference"] > 0 and plain["kl/reference"] is None
    assert metrics["loss"] == plain["loss"], "only algo.kl_coef adds a KL term"
    seen, prompt = split_by(batches, "responses"), rounds[0][0].prompt.tokens
    assert len(seen) == 2 * len(as_samples(rounds))
    for first, second in zip(seen[: len(seen) // 2], seen[len(seen) // 2 :], strict=True):
        assert second["reference_logprobs"] == pytest.approx(first["logprobs"], abs=1e-5)
        assert second["reference_logprobs"] != pytest.approx(second["logprobs"], abs=1e-4)
        known = routes[(*prompt, *first["ids"].tolist())][len(prompt) :]
        assert np.array_equal(first["routes"][: len(known)], known)
        assert np.unique(first["routes"][len(known) :]).tolist() == [-1]


def test_a_users_loss_sees_the_routes_of_every_layer_without_declaring_them(train, models):
    rounds = [make_step(1)[0][:1]]
    routes, prompt = give_routes(rounds, known_tokens=20), rounds[0][0].prompt.tokens
    settings = [WATCHED, "learner.replay_routing=true", PP2]
    *_, (_, batches) = train.each(train_and_watch, models["moe"], settings, pack([rounds]))
    longest = max(split_by(batches, "responses"), key=lambda response: len(response["ids"]))
    known = routes[(*prompt, *longest["ids"].tolist())][len(prompt) :]
    assert len(known) and np.array_equal(longest["routes"][: len(known)], known)


@pytest.mark.parametrize(
    "layout", [[], [DP2], [DP2, "learner.micro_batch_tokens=150"], [CP2]], ids=str
)
def test_groups_stay_whole_for_a_loss_that_declares_it(train, models, layout):
    groups = [group for groups in make_step(1) for group in groups]
    groups[1].prompt = groups[0].prompt  # sorted for sharing, their responses would mix
    groups[2].trajectories[0].advantage = 1.0  # without one, splitting the group would not show

    def run(loss, settings, declared=None):
        settings = [f"algo.loss={LOSSES_FILE}:{loss}", *settings]
        return train.each(train_and_watch, models["qwen3"], settings, pack([[groups]]), declared)

    def ids_by_group(by_rank):
        batches = [batch for _, batches in by_rank for batch in batches]
        return {tuple(sorted(group["ids"].tolist())) for group in split_by(batches, "groups")}

    whole = {tuple(sorted(x for t in group.trajectories for x in t.tokens)) for group in groups}
    together = run("policy_gradient", layout, LossNeeds(whole_groups=True))
    apart = run("policy_gradient", layout)
    assert ids_by_group(together) == whole != ids_by_group(apart)
    assert all(batches for _, batches in together), "every rank should have work"
    assert reference.largest_difference(gradients_of(together), gradients_of(apart)) < 1e-6

    # This loss compares responses, so it is right only where it sees whole groups.
    at_once = gradients_of(run("against_the_group", ["learner.micro_batch_tokens=4096"]))
    together = run("against_the_group", layout, LossNeeds(whole_groups=True))
    apart = run("against_the_group", layout)
    assert reference.largest_difference(gradients_of(together), at_once) < 1e-6
    assert reference.largest_difference(gradients_of(apart), at_once) > 1e-4
