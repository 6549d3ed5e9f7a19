"""In the real learner, no layout changes the gradient of a loss or of a correction."""

import copy
from pathlib import Path

import pytest
import torch

from asyncrl.trajectory import Ints, Trajectory
from tests.learner.common import ADAM, CP2, DP2, PP2, TEMPERATURE, TP2, as_samples, make_step
from tests.support import reference

# None of this depends on Megatron's version.
pytestmark = pytest.mark.parametrize("train", ["installed"], indirect=True, scope="package")

OWN = Path(__file__).parents[2] / "examples" / "own_loss.py"
REGULARISED = "kl_coef: 0.3, entropy_coef: 0.1"
METHODS = [
    "correction: sequence, aggregation: sequence_mean",
    "correction: band, reject_beyond: 1.5, aggregation: constant",
    "correction: m2po, m2_limit: 0.1, ess_scaled_lr: true",
    f"preset: dapo, {REGULARISED}",
    "preset: gspo, clip_low: 0.3, clip_high: 0.3",
    "preset: cispo, proximal: interpolated, correction: none",
    "loss: dppo, clip_low: 0.01, clip_high: 0.01, reject_beyond: 2",
    "loss: ppo, proximal: published, clip_low: 0.02, clip_high: 0.02",
    f"loss: '{OWN}:soft_gate'",
]
LAYOUTS = [
    ["learner.micro_batch_tokens=4096"],
    [DP2],
    [CP2, "learner.micro_batch_tokens=64"],
]


def steps_with_gaps():
    """Make steps with observations, and a last one with fewer responses than there are ranks."""
    steps = [make_step(1), make_step(2), [make_step(3)[0][:1]]]
    for rounds in steps[:2]:
        rounds[0][0].trajectories[-1].observations.append((3, 9))
    del steps[2][0][0].trajectories[:-1]
    return steps


def figures(step):
    metrics = step["result"][1]
    return {key: x for key, x in metrics.items() if x is not None and key != "tokens/packed"}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=lambda text: text[:24])
def test_any_packing_gives_the_same_gradient(train, models, method):
    settings = [f"algo={{{method}}}", "staleness={max_lag: 2, publish_every: 3}"]
    alone = ["learner.micro_batch_tokens=1", "learner.share_prefixes=false"]
    expected = train(models["qwen3"], [*settings, *alone], steps_with_gaps())
    assert all(step["result"][1]["grad_norm"] > 0 for step in expected[:2])
    for layout in LAYOUTS:
        results = train(models["qwen3"], [*settings, *layout], steps_with_gaps())
        for ours, theirs in zip(results, expected, strict=True):
            assert reference.largest_difference(ours["gradients"], theirs["gradients"]) < 2e-6
            assert figures(ours) == pytest.approx(figures(theirs), rel=1e-3, abs=1e-5)


def steps_with_episodes(as_one_sequence):
    """Make episodes that each have a second sequence, which goes on from their first.

    One sequence with both turns is then the same episode, and must have the same gradient.
    """
    rounds = make_step(1)
    for group in [group for groups in rounds for group in groups]:
        for response in group.trajectories:
            second = Trajectory(prompt=Ints([*group.prompt.tokens, *response.tokens, 9]))
            second.extend([11, 12, 13], [-4.0, -3.5, -5.0], 0)
            if as_one_sequence:
                response.extend([9], [0.0], 0, observed=True)
                response.extend(second.tokens, second.logprobs, 0)
            else:
                response.further.append(second)
    return [rounds]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["loss: pg", *METHODS], ids=lambda text: text[:24])
def test_an_episodes_sequences_count_as_one_response(train, models, method):
    settings = [f"algo={{{method}}}"]
    (expected,) = train(models["qwen3"], settings, steps_with_episodes(as_one_sequence=True))
    assert expected["result"][1]["grad_norm"] > 0
    for layout in (["learner.micro_batch_tokens=1"], [DP2]):
        (ours,) = train(models["qwen3"], settings + layout, steps_with_episodes(False))
        assert reference.largest_difference(ours["gradients"], expected["gradients"]) < 2e-6
        assert ours["result"][1]["lr"] == pytest.approx(expected["result"][1]["lr"], rel=1e-3)


@pytest.mark.parametrize("layout", [[], [DP2]], ids=str)
def test_a_wholly_masked_batch_has_no_gradient(train, models, layout):
    settings = [f"algo={{reject_beyond: 1.000001, {REGULARISED}}}", *layout]
    (result,) = train(models["qwen3"], settings, [make_step(1)])
    skipped, metrics = result["result"]
    assert (skipped, metrics["grad_norm"], metrics["loss/masked"]) == (False, 0, 1)


@pytest.mark.parametrize("layout", [[TP2], [PP2]], ids=str)
@pytest.mark.slow
def test_m2po_and_the_scaled_rate_match_their_papers(train, models, layout):
    settings = ["algo={correction: m2po, m2_limit: 0.1, ess_scaled_lr: true}", *layout]
    rounds = make_step(1)
    (ours,) = train(models["mistral"], settings, [rounds])

    model, samples = reference.load(models["mistral"]), list(as_samples(rounds).values())
    logprobs = [distributions(model, x).log_prob(torch.tensor(x["tokens"])) for x in samples]
    gaps = [
        now.detach() - torch.tensor(x["logprobs"]) for now, x in zip(logprobs, samples, strict=True)
    ]
    weights = (
        torch.stack([gap.sum() for gap, x in zip(gaps, samples, strict=True) if x["advantage"]])
        .double()
        .exp()
    )
    lr = ADAM["lr"] * float(weights.mean() ** 2 / weights.square().mean()) ** 0.5
    advantages = torch.tensor([x["advantage"] for x in samples for _ in x["tokens"]])
    gap, kept = torch.cat(gaps), torch.ones(len(advantages), dtype=torch.bool)
    while gap[at_risk := kept & (gap * advantages > 0)].square().mean() > 0.1:
        kept[(gap.square() * at_risk).argmax()] = False
    assert 0 < (~kept).sum() < (gap * advantages > 0).sum()
    (-kept.float() * gap.exp() * advantages * torch.cat(logprobs)).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    reference.adamw(model, **ADAM | {"lr": lr}).step()
    metrics = ours["result"][1]
    assert (metrics["grad_norm"], metrics["lr"]) == pytest.approx((float(norm), lr), rel=1e-3)
    assert lr < 0.9 * ADAM["lr"]
    assert reference.largest_difference(ours["weights"], reference.weights_of(model)) < 1e-5


def distributions(model, sample):
    ids = torch.tensor([[*sample["prompt_tokens"], *sample["tokens"]]])
    logits = model(ids).logits[0, len(sample["prompt_tokens"]) - 1 : -1] / TEMPERATURE
    return torch.distributions.Categorical(logits=logits)


@pytest.mark.parametrize("layout", [[TP2], [PP2], [DP2]], ids=str)
@pytest.mark.slow
def test_decoupled_ppo_with_kl_and_entropy_matches_transformers(train, models, tmp_path, layout):
    """The last step has no advantage at all, and follows a resume."""
    method = f"loss: ppo, proximal: published, clip_low: 0.05, clip_high: 0.05, {REGULARISED}"
    settings = [f"algo={{{method}}}", "staleness={max_lag: 1, publish_every: 2}", *layout]
    steps = [*(make_step(seed) for seed in range(4)), make_step(4)[1:2]]
    results = train(models["mistral"], settings, steps[:4], save=tmp_path)
    results += train(models["mistral"], settings, steps[4:], load=tmp_path)

    model, first = reference.load(models["mistral"]), reference.load(models["mistral"])
    optimizer = reference.adamw(model, **ADAM)
    for version, (rounds, ours) in enumerate(zip(steps, results, strict=True)):
        if version % 2 == 0:
            published = copy.deepcopy(model)
        losses, entropies = [], []
        for sample in as_samples(rounds).values():
            tokens, advantage = torch.tensor(sample["tokens"]), sample["advantage"]
            with torch.no_grad():
                old, initial = (
                    distributions(m, sample).log_prob(tokens) for m in (published, first)
                )
            now = distributions(model, sample)
            ratio, to_first = (now.log_prob(tokens) - old).exp(), initial - now.log_prob(tokens)
            loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.95, 1.05))
            loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
            weight = (old - torch.tensor(sample["logprobs"])).exp().clamp(max=2)
            entropies.append(now.entropy())
            losses.append(
                weight * loss + 0.3 * (to_first.exp() - 1 - to_first) - 0.1 * entropies[-1]
            )
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        metrics = ours["result"][1]
        assert metrics["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
        assert metrics["entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-5)
        assert (metrics["loss/clipped"] > 0) == (version % 2 == 1)
        assert reference.largest_difference(ours["weights"], reference.weights_of(model)) < 1e-5
