"""Advantages, losses, corrections, diagnostics and packing are checked on small worked cases."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import ConfigError, load_config
from asyncrl.algo import advantages, diagnostics, second_moment
from asyncrl.algo.corrections import interpolate
from asyncrl.algo.load import check_algo, load_loss
from asyncrl.algo.objective import denominator, objective
from asyncrl.algo.tokens import Tokens
from asyncrl.config.algo import AlgoSettings
from asyncrl.config.load import as_overrides
from asyncrl.config.schedule import learning_rate
from asyncrl.models.packing.balance import deal
from asyncrl.models.packing.pack import pack

# Two responses: two tokens with advantage 2, and three with advantage -1.
ADVANTAGES, RESPONSES = [2.0, 2, -1, -1, -1], [0, 0, 1, 1, 1]
NOW = [0.6, 0.2, 0.1, 0.4, 0.8]
SAMPLER = [0.4, 0.4, 0.2, 0.4, 0.1]  # so the ratios are 1.5, 0.5, 0.5, 1 and 8
MEAN_RATIOS = 0.75 ** (1 / 2), 4 ** (1 / 3)


def tokens_of(*tensors, **streams):
    """Complete the tensors from `logprobs` to `responses`, as those of one group."""
    zeros = torch.zeros_like(tensors[-1])
    return Tokens(*tensors, groups=zeros, ids=zeros, streams=streams)


def work_out(proximal=None, reference=None, **settings):
    settings = AlgoSettings(**settings)
    proximal = proximal or (SAMPLER if settings.method.proximal == "sampler" else NOW)
    logprobs, entropy = torch.tensor(NOW).log().requires_grad_(), torch.ones(5, requires_grad=True)
    others = [torch.tensor(SAMPLER).log(), torch.tensor(proximal).log(), torch.tensor(ADVANTAGES)]
    lags = torch.tensor([2, 0, 2, 2, 0])
    streams = {"reference_logprobs": torch.tensor(reference).log()} if reference else {}
    tokens = tokens_of(logprobs, entropy, *others, lags, torch.tensor(RESPONSES), **streams)
    result = objective(tokens, load_loss(settings.method.loss), settings)
    result.total.backward()
    return tokens, result


@pytest.mark.parametrize(
    ("settings", "gradient"),
    [
        ({}, [-3, -1, 0.5, 1, 2]),
        ({"correction": "none"}, [-2, -2, 1, 1, 1]),
        ({"correction": "sequence"}, [-1.5, -1.5, 2, 2, 2]),
        ({"correction": "band", "ratio_floor": 0.6}, [-3, 0, 0, 1, 0]),
        ({"reject_beyond": 1.3}, [-3, -1, 0, 0, 0]),
        ({"reject_beyond": 1.1}, [0, 0, 0, 0, 0]),
        ({"aggregation": "sequence_mean"}, [-3 / 2, -1 / 2, 0.5 / 3, 1 / 3, 2 / 3]),
        ({"loss": "ppo"}, [0, -1, 0, 1, 0]),
        ({"loss": "ppo", "dual_clip": 0}, [0, -1, 0, 1, 8]),
        ({"loss": "ppo", "clip_high": 0.6}, [-3, -1, 0, 1, 0]),
        ({"loss": "ppo", "reject_beyond": 1.3}, [0, -1, 0, 0, 0]),
        ({"loss": "gspo"}, [-MEAN_RATIOS[0]] * 2 + [MEAN_RATIOS[1] / 3] * 3),
        ({"loss": "gspo", "dual_clip": 1.5}, [-MEAN_RATIOS[0]] * 2 + [0] * 3),
        ({"loss": "cispo"}, [-2.4, -1, 0.5, 1, 1.2]),
        ({"loss": "dppo"}, [0, -1, 0.5, 1, 8]),
        ({"loss": "dppo", "clip_low": 0.05, "clip_high": 0.25}, [-3, -1, 0, 1, 8]),
    ],
    ids=str,
)
def test_the_gradient_by_each_logprob(settings, gradient):
    tokens, _ = work_out(**settings)
    assert tokens.logprobs.grad.tolist() == pytest.approx(gradient, abs=1e-5)


@pytest.mark.parametrize(
    ("limit", "gradient"),
    [(0.4, [-3, -1, 0.5, 1, 8]), (0.2, [-3, -1, 0, 1, 8]), (0.1, [0, -1, 0, 1, 8])],
)
def test_m2po_masks_only_tokens_that_moved_the_way_they_are_pushed(limit, gradient):
    """Those are the first and the third, whose squared log-ratios are 0.164 and 0.480."""
    tokens, _ = work_out()
    tokens.logprobs.grad = None
    cutoff = second_moment.cutoff_of(second_moment.histogram_of(tokens), limit)
    objective(tokens, load_loss("pg"), AlgoSettings(correction="m2po"), cutoff).total.backward()
    assert tokens.logprobs.grad.tolist() == pytest.approx(gradient, abs=1e-5)


def test_m2po_histograms_add_up_to_the_mask_that_sorting_gives():
    noise = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)) ** 3 / 3
    ones, zeros = torch.ones(5000), torch.zeros(5000)
    parts = [tokens_of(x, zeros, zeros, x, ones, zeros, zeros.long()) for x in noise]
    cutoff = second_moment.cutoff_of(sum(map(second_moment.histogram_of, parts)), 0.04)
    squares = noise[noise > 0].square().sort().values
    by_sorting = int((squares.cumsum(0) <= 0.04 * torch.arange(1, len(squares) + 1)).sum())
    assert by_sorting - 15 <= (squares < cutoff).sum() <= by_sorting < len(squares) - 1000


def test_ppo_and_gspo_values():
    _, result = work_out(loss="ppo")
    assert result.total.item() == pytest.approx(-2 * 1.2 - 2 * 0.5 + 0.8 + 1 + 3)
    assert result.by_token["loss/clipped"].tolist() == [True, False, True, False, True]
    # Against this proximal policy the first response's ratio is 2, and the second's 1/2.
    tokens, result = work_out([0.3, 0.1, 0.2, 0.8, 1.6], loss="gspo", correction="none")
    assert result.total.item() == pytest.approx(-2 * 1.0004 + 0.9997)
    assert not tokens.logprobs.grad.any()


def test_decoupled_ppo_weighs_by_one_ratio_and_clips_the_other():
    settings = AlgoSettings(loss="ppo", proximal="published")
    logprobs = torch.tensor([0.33, 0.6]).log().requires_grad_()
    sampler, proximal = torch.tensor([0.2, 0.2]).log(), torch.tensor([0.3, 0.3]).log()
    zeros = torch.zeros(2, dtype=torch.long)
    tokens = tokens_of(logprobs, zeros, sampler, proximal, torch.ones(2), zeros, zeros)
    total = objective(tokens, load_loss("ppo"), settings).total
    total.backward()
    assert total.item() == pytest.approx(-1.5 * (1.1 + 1.2))
    assert logprobs.grad.tolist() == pytest.approx([-1.5 * 1.1, 0])
    between = interpolate(torch.full([4], -1.0), torch.full([4], -5.0), torch.tensor([0, 1, 2, 4]))
    assert between.tolist() == [-5, -5, -3, -2]


def test_kl_and_entropy_terms():
    tokens, result = work_out(reference=[0.3, 0.4, 0.1, 0.4, 0.8], kl_coef=2, entropy_coef=0.1)
    kl = [0.5 - 1 + math.log(2), 2 - 1 - math.log(2), 0, 0, 0]
    assert result.by_token["kl/reference"].tolist() == pytest.approx(kl, abs=1e-6)
    assert tokens.logprobs.grad.tolist() == pytest.approx([-3 + 1, -1 - 2, 0.5, 1, 2])
    assert tokens.entropy.grad.tolist() == pytest.approx([-0.1] * 5)


def test_denominators_and_advantages():
    kinds = ("token_mean", "sequence_mean", "constant")
    assert [denominator(kind, [2, 3, 0], 10) for kind in kinds] == [5, 2, 20]
    assert advantages.dr_grpo([1, 0, 0, 0]) == [0.75, -0.25, -0.25, -0.25]
    assert advantages.grpo([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)
    assert advantages.rloo([1, 0, 0, 0]) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    for function in (advantages.grpo, advantages.dr_grpo, advantages.rloo, advantages.remax):
        assert (function([0.1] * 3), function([0.7])) == ([0, 0, 0], [0])


def test_diagnostics_come_from_ratios_before_truncation():
    metrics = diagnostics.metrics_of(Counter(diagnostics.sums_of(*work_out())))
    expected = {
        "ratio/ess_tokens": 11.5**2 / (5 * 67.75),
        "ratio/ess_responses": 4.75**2 / (2 * 16.5625),
        "ratio/capped": 0.2,
        "mismatch/kl": (11.5 - 5 - math.log(3)) / 5,
        "mismatch/gap_at_lag_0": math.log(2 * 8) / 2,
        "mismatch/gap_at_lag_2": math.log(1.5 * 2) / 3,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_sequence_weights_from_a_stale_sampler_give_the_on_policy_gradient():
    """Take every response of three tokens out of three, with a logit for each prefix and token."""
    torch.manual_seed(0)
    logits = torch.randn(13, 3, dtype=torch.float64, requires_grad=True)
    stale = logits.detach() + torch.randn(13, 3)
    rewards, zeros = torch.randn(27, dtype=torch.float64), torch.zeros(3, dtype=torch.long)

    def logprobs_of(table, response):
        first, second, _ = response
        return table.log_softmax(1)[[0, 1 + first, 4 + 3 * first + second], list(response)]

    def expected_gradient(correction):
        settings, total = AlgoSettings(correction=correction, ratio_cap=1e9), 0
        for response, reward in zip(responses, rewards, strict=True):
            now, then = logprobs_of(logits, response), logprobs_of(stale, response)
            tokens = tokens_of(now, zeros, then, now.detach(), reward.expand(3), zeros, zeros)
            total += then.sum().exp() * objective(tokens, load_loss("pg"), settings).total
        return torch.autograd.grad(total, logits)[0]

    responses = list(itertools.product(range(3), repeat=3))
    chances = torch.stack([logprobs_of(logits, response).sum().exp() for response in responses])
    (on_policy,) = torch.autograd.grad(-(chances * rewards).sum(), logits)
    assert (expected_gradient("sequence") - on_policy).abs().max() < 1e-12
    for biased in ("token", "none"):
        assert (expected_gradient(biased) - on_policy).abs().max() > 0.01


def test_a_setting_beats_the_preset_also_in_a_slurm_script():
    config = load_config(None, ["algo.preset=dapo", "algo.clip_high=0.2"])
    method = load_config(None, as_overrides(config)).algo.method
    assert (method.loss, method.clip_high, method.dual_clip) == ("ppo", 0.2, 10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("loss: pop", "loss is pg, ppo"),
        ("proximal: published", "needs a loss that clips"),
        ("preset: dapo, correction: band", "would do nothing"),
        ("loss: ppo, dual_clip: 0.5", "0 or above 1"),
        ("loss: 'OWN:summed'", "an entry for each token"),
        ("loss: 'OWN:constant'", "must depend on"),
        ("loss: 'OWN:absent'", "has no function absent"),
        ("advantage: 'OWN:summed'", "TypeError"),
        ("advantage: 'OWN:short'", "a finite number for each"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    (tmp_path / "own.py").write_text(
        "summed = lambda tokens: tokens.logprobs.sum()\n"
        "constant = lambda tokens: tokens.advantages\n"
        "short = lambda rewards, lengths: rewards[1:]\n"
    )
    override = f"algo={{{settings}}}".replace("OWN", str(tmp_path / "own.py"))
    with pytest.raises(ConfigError, match=message):
        check_algo(load_config(None, [override, "batch.samples_per_prompt=4"]), model=None)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.8, 0.6]), ("cosine", [1, 0.85, 0.55])],
)
def test_learning_rates(schedule, rates):
    learner = f"learner={{lr: 1, warmup_steps: 2, lr_schedule: {schedule}, min_lr_ratio: 0.4}}"
    config = load_config(None, ["run.steps=5", learner])
    assert [learning_rate(config, config.learner.lr, n) for n in range(1, 6)] == pytest.approx(
        [0.5, 1, *rates]
    )


@given(st.lists(st.integers(1, 40), max_size=60), st.integers(40, 200), st.integers(1, 5))
def test_ranks_get_equally_many_packs_and_every_sequence_once(lengths, budget, ranks):
    sequences = [np.full(length, number, np.int32) for number, length in enumerate(lengths)]
    by_rank = deal(sequences, budget, True, ranks)
    packs = [chosen for dealt in by_rank for chosen in dealt]
    assert sorted(index for chosen in packs for index in chosen) == list(range(len(lengths)))
    assert {len(dealt) for dealt in by_rank} == {len(packs) // ranks}
    assert all(sum(lengths[index] for index in chosen) <= budget for chosen in packs)


@given(
    st.lists(st.tuples(st.integers(0, 6), st.lists(st.integers(0, 2), min_size=1, max_size=9))),
    st.integers(5, 60),
    st.booleans(),
    st.integers(1, 4),
)
def test_a_group_that_must_stay_together_is_in_one_pack(responses, budget, share, ranks):
    groups, sequences = [x[0] for x in responses], [np.array(x[1], np.int32) for x in responses]
    by_rank = deal(sequences, budget, share, ranks, groups)
    packs = [chosen for dealt in by_rank for chosen in dealt if chosen]
    assert sorted(index for chosen in packs for index in chosen) == list(range(len(responses)))
    assert len({len(dealt) for dealt in by_rank}) == 1
    groups_by_pack = [{groups[index] for index in chosen} for chosen in packs]
    assert sum(map(len, groups_by_pack)) == len(set(groups))
    for chosen, its_groups in zip(packs, groups_by_pack, strict=True):
        size = len(pack([sequences[index] for index in chosen], share).tokens)
        assert size <= budget or len(its_groups) == 1


@pytest.mark.parametrize("ranks", [1, 3])
def test_copies_of_a_long_shared_prefix_are_bounded(ranks):
    # As tokens, all 100 fit one pack. Counted in full, 15 of them fit 8 times its budget.
    sequences = [np.array([0] * 511 + [number + 1] * 2, np.int32) for number in range(100)]
    packs = [chosen for dealt in deal(sequences, 1024, True, ranks) for chosen in dealt]
    assert sorted(index for chosen in packs for index in chosen) == list(range(100))
    assert 12 <= max(map(len, packs)) <= 15


def test_ranks_get_about_equally_many_tokens():
    lengths = np.random.default_rng(0).integers(10, 400, 100)
    by_rank = deal([np.full(n, i, np.int32) for i, n in enumerate(lengths)], 4096, True, 4)
    loads = [sum(lengths[chosen].sum() for chosen in dealt) for dealt in by_rank]
    assert max(loads) < 1.1 * np.mean(loads)
