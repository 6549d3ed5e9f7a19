"""The objectives beyond GRPO match cases worked by hand, and bad settings for them are refused."""

import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from asyncrl import ConfigError, RunError, load_config
from asyncrl.algo import diagnostics
from asyncrl.algo.distillation import with_teacher
from asyncrl.algo.load import load_advantage, load_loss
from asyncrl.algo.needs import needs_of
from asyncrl.algo.objective import objective
from asyncrl.algo.own_advantage import set_advantage
from asyncrl.algo.pairs import as_sides, pairs_of, sides_of
from asyncrl.algo.returns import discounted_sums, gae
from asyncrl.algo.streams import token_advantages, token_rewards
from asyncrl.algo.tokens import Tokens
from asyncrl.config.algo import AlgoSettings
from asyncrl.launch.preflight import preflight
from asyncrl.queue.state import QueueState, decode_state, pack_state
from asyncrl.trajectory import Trajectory
from asyncrl.wire.messages import Scored
from tests.made_up.rollouts import stored_bytes
from tests.support.audit import audit, read_samples
from tests.support.simulated.run import ROWS, Odds, SimulatedRun
from tests.support.tiny import WORDS, make_model
from tests.test_queue import chunk, serving, snapshot

# The preferred response has two tokens, and the rejected one has three.
NOW, REFERENCE = [0.5, 0.5, 0.5, 0.25, 0.5], [0.25, 0.5, 0.5, 0.5, 0.5]
SIDES, RESPONSES = [1.0, 1, -1, -1, -1], [0, 0, 1, 1, 1]


def tokens_with(advantages, sampler=(0.1,) * 5, **streams):
    logprobs, zeros = torch.tensor(NOW).log().requires_grad_(), torch.zeros(5, dtype=torch.long)
    return Tokens(
        logprobs=logprobs,
        entropy=torch.ones(5),
        sampler_logprobs=torch.tensor(sampler).log(),
        proximal_logprobs=logprobs.detach(),
        advantages=torch.tensor(advantages),
        lags=zeros,
        responses=torch.tensor(RESPONSES),
        groups=zeros,
        ids=zeros,
        streams={name: torch.tensor(values).log() for name, values in streams.items()},
    )


def loss_and_gradient(tokens, responses, **settings):
    settings = AlgoSettings(**settings)
    result = objective(tokens, load_loss(settings.method.loss), settings)
    (result.total / responses).backward()
    sums = Counter(diagnostics.sums_of(tokens, result))
    metrics = diagnostics.metrics_of(sums, settings.loss_needs.pairs)
    return result.total.item() / responses, tokens.logprobs.grad.tolist(), metrics


LOG_4 = math.log(4)  # The preferred response has become twice as likely, and the other half.


@pytest.mark.parametrize(
    ("settings", "loss", "slopes"),
    [
        # sigmoid(0.5 log 4) is 2/3.
        ({"loss": "dpo", "preference_beta": 0.5}, math.log(3 / 2), (-1 / 6, 1 / 6)),
        ({"loss": "ipo", "preference_beta": 0.5}, (LOG_4 - 1) ** 2, (2 * LOG_4 - 2, 2 - 2 * LOG_4)),
        # The mean log-probabilities are -log 2 and -4/3 log 2, and sigmoid(log 2 - log 3) is 2/5.
        (
            {"loss": "simpo", "preference_beta": 3, "preference_margin": math.log(3)},
            math.log(5 / 2),
            (-3 / 5 * 3 / 2, 3 / 5 * 3 / 3),
        ),
    ],
    ids=["dpo", "ipo", "simpo"],
)
def test_a_pair_worked_by_hand(settings, loss, slopes):
    tokens = tokens_with(SIDES, reference_logprobs=REFERENCE)
    found, gradient, metrics = loss_and_gradient(tokens, responses=2, **settings)
    assert found == pytest.approx(loss, rel=1e-5)
    assert gradient == pytest.approx([slopes[0]] * 2 + [slopes[1]] * 3, rel=1e-5)
    assert (metrics["preference/pairs"], metrics["preference/accuracy"]) == pytest.approx((1, 1))


def test_a_teachers_term_worked_by_hand():
    """The second response has no teacher, and the first was sampled at half its probability."""
    teacher = [0.125, 1.0, *[math.nan] * 3]
    tokens = tokens_with([1.0] * 5, [0.25, 0.25, 0.5, 0.25, 0.5], teacher_logprobs=teacher)
    _, gradient, metrics = loss_and_gradient(with_teacher(tokens, 0.5), responses=1)
    assert gradient == pytest.approx([-2 * (1 - LOG_4 / 2), -2 * (1 + LOG_4 / 4), -1, -1, -1])
    assert metrics["kl/teacher"] == pytest.approx((math.log(2) - LOG_4) / 2)


def test_the_teachers_term_has_the_gradient_of_the_reverse_kl():
    logits = torch.tensor([0.3, -1.0, 2.0, 0.0, 0.5], requires_grad=True)
    teacher, logprobs = torch.tensor([0.1, 0.2, 0.3, 0.15, 0.25]), logits.log_softmax(0)
    divergence = (logprobs.exp() * (logprobs - teacher.log())).sum()
    tokens = tokens_with([0.0] * 5, teacher_logprobs=teacher.tolist())
    tokens.logprobs.data.copy_(logprobs)
    expectation = -(logprobs.detach().exp() * with_teacher(tokens, 1).advantages * logprobs).sum()
    exact, ours = (
        torch.autograd.grad(x, logits, retain_graph=True) for x in (divergence, expectation)
    )
    assert ours[0].tolist() == pytest.approx(exact[0].tolist(), abs=1e-6)


def test_gae_and_returns_worked_by_hand():
    rewards, values = torch.tensor([0.0, 1, 2, 0, 4]), torch.tensor([1.0, 2, 0, 4, 2])
    is_last = torch.tensor([False, True, False, False, True])
    # With gamma 0.5, the temporal differences are 0, -1, and 4, -3, 2.
    assert gae(rewards, values, is_last, 0.5, 0.5).tolist() == [-0.25, -1, 3.375, -2.5, 2]
    assert gae(rewards, values, is_last, 0.5, 0).tolist() == [0, -1, 4, -3, 2]
    assert discounted_sums(rewards, is_last, 0.5).tolist() == [0.5, 1, 3, 2, 4]
    assert gae(rewards, values, is_last, 1, 1).tolist() == [0, -1, 6, 0, 2]


def test_a_return_reaches_back_over_a_long_response():
    rewards, is_last = torch.zeros(32_769), torch.zeros(32_769, dtype=torch.bool)
    rewards[-1] = is_last[-1] = 1
    assert discounted_sums(rewards, is_last, 1.0).unique().tolist() == [1]
    first = discounted_sums(rewards, is_last, 0.9999)[0]
    assert first.item() == pytest.approx(0.9999**32_768, rel=2e-3)


def episode(reward, placed=None, **fields):
    """Make a response of two turns with two tokens each, and an observation between them."""
    response = Trajectory(reward=reward, **fields)
    for tokens, is_observed in (([5, 6], False), ([7], True), ([8, 9], False)):
        response.extend(tokens, [-1.0] * len(tokens), 0, is_observed)
    if placed:
        response.streams["token_rewards"] = np.float32(placed).tobytes()
    return response


def test_what_is_left_of_a_reward_goes_to_the_last_token():
    assert token_rewards.on_loss_tokens(episode(3.0)).tolist() == [0, 0, 0, 3]
    assert token_rewards.on_loss_tokens(episode(3.0, [1, 0, 0.5, 0, 0])).tolist() == [
        1,
        0.5,
        0,
        1.5,
    ]
    late = episode(3.0, [1, 0, 0.5, 0, 0], too_old=1)  # What its first token earned is past.
    assert token_rewards.on_loss_tokens(late).tolist() == [0.5, 0, 1.5]


def test_the_best_is_paired_with_the_worst_and_ties_are_left_out():
    responses = [episode(reward) for reward in (1, 0, 3, 1, 2, 1, 1)]
    assert pairs_of(responses) == [(2, 1), (4, 6)]
    assert sides_of(responses) == [0, -1, 1, 0, 1, 0, -1]
    assert pairs_of([episode(1), episode(1), Trajectory(reward=0.0)]) == []


def test_a_pair_has_its_sides_whatever_advantages_another_loss_left_it():
    preferred, rejected = episode(1.0, further=[episode(None)]), episode(0.0, advantage=0.0)
    set_advantage(preferred, np.full(8, 0.25))
    sides = [x for side in as_sides(preferred, rejected) for x in side.one_for_each_sequence()]
    assert [(x.advantage, x.streams) for x in sides] == [(1, {}), (1, {}), (-1, {})]
    assert preferred.advantage == 0.25


def test_a_step_without_pairs_says_so():
    metrics = diagnostics.metrics_of(Counter(), of_pairs=True)
    assert metrics["preference/pairs"] == 0 and math.isnan(metrics["preference/accuracy"])


def own_advantage(tmp_path, text):
    (tmp_path / "own.py").write_text(f"advantage = {text}\n")
    return load_advantage(f"{tmp_path / 'own.py'}:advantage")


def test_a_users_advantage_may_have_a_value_for_each_token(tmp_path):
    text = "lambda rewards, lengths, responses: [responses[0].rewards * responses[0].ids, 2]"
    responses = [episode(0.5, [0, 1.5, 0, 0, 0], further=[episode(None)]), episode(1.0)]
    for response, own in zip(responses, own_advantage(tmp_path, text)(responses), strict=True):
        set_advantage(response, own)
    values = [token_advantages.STREAM.numbers_of(x).tolist() for x in responses[0].sequences]
    assert values == [[0, 9, 0, 0, 0], [0, 0, 0, 0, -9]]
    assert [response.advantage for response in responses] == [0, 2]
    assert needs_of(load_config()).trains_on(responses[0])


@pytest.mark.parametrize(
    "text",
    [
        "lambda rewards, responses: [x * n for x, n in zip(rewards, responses)]",
        "lambda rewards, _: 4 * __import__('torch').tensor(rewards).bfloat16().requires_grad_()",
    ],
    ids=["the lengths are called responses", "a tensor"],
)
def test_a_users_advantage_may_name_its_parameters_and_return_any_numbers(tmp_path, text):
    assert own_advantage(tmp_path, text)([episode(0.5), episode(-1.0)]) == [2, -4]


@pytest.mark.parametrize(
    ("result", "message"),
    [("[[1, 2, 3]]", "4 sampled tokens one number or 4"), ("[[1, 2, 3, 1e39]]", "finite number")],
)
def test_bad_values_for_tokens_are_refused(tmp_path, result, message):
    with pytest.raises(RunError, match=message):
        own_advantage(tmp_path, f"lambda rewards, lengths: {result}")([episode(1.0)])


def test_remax_samples_a_greedy_baseline_and_does_not_train_on_it():
    settings = ["algo.advantage=remax", "batch={prompts: 1, samples_per_prompt: 2}"]
    config = load_config(None, [*settings, "staleness.max_lag=0"])
    groups, _ = serving(QueueState(), config=config)
    state = decode_state(stored_bytes(pack_state(snapshot(groups))))
    groups, tasks = serving(state, config=config)
    assert [task.sampling.temperature for task in tasks] == [1, 1, 0]
    for task, reward in zip(tasks, (1.0, 0.0, 0.25), strict=True):
        groups.add_chunk(chunk(task.lease, 0, [6], finish="stop"))
        finished = groups.add_score(Scored(task.lease, 1, reward, None))
    (group,) = groups.hand_out()
    assert [response.advantage for response in group.trajectories] == [0.75, -0.25]
    assert [response.reward for response in finished.greedy] == [0.25]


def test_remax_names_the_error_that_left_a_whole_group_unscored():
    settings = ["algo.advantage=remax", "batch={prompts: 1, samples_per_prompt: 2}"]
    config = load_config(None, [*settings, "reward.fn=compare", "staleness.max_lag=0"])
    groups, tasks = serving(QueueState(), config=config)
    for task, finish in zip(tasks, ("error", "stop", "stop"), strict=True):
        groups.add_chunk(chunk(task.lease, 0, [6], finish=finish))
        finished = groups.add_score(Scored(task.lease, 1, None, {"error": "Broken."}.get(finish)))
    assert (finished.reason, finished.detail) == ("env_error", "Broken.")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["algo.advantage=remax", "staleness.overdue=allow"],
        ["algo.advantage=gae", "batch={prompts: 512, samples_per_prompt: 1}", "run.steps=3"],
        ["algo.loss=dpo", "rollout.replicas=2"],
    ],
    ids=lambda settings: settings[0],
)
def test_every_prompt_is_accounted_for_through_mishaps(tmp_path, no_fsync, settings):
    odds = Odds(slow_response=0.1, resend=0.1, bad_reward=0.02)
    run = SimulatedRun(tmp_path, ["run.steps=12", "checkpoint.every_steps=1", *settings], odds=odds)
    run.run_until(lambda: run.step >= 1)
    run.kill_a_replica()
    run.run_until(lambda: run.step >= 2)
    run.start()
    run.finish()
    assert not any(audit(tmp_path, ROWS).values())
    assert all(sample["advantage"] for sample in read_samples(tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algo={loss: dpo, advantage: rloo}", "advantage is set, but it would do nothing"),
        ("algo={loss: ipo, kl_coef: 0.1}", "kl_coef is set"),
        ("algo={loss: ipo, ratio_cap: 3}", "ratio_cap is set"),
        ("algo={loss: simpo, reference: other}", "with loss=simpo and no KL term"),
        ("algo={loss: dpo, preference_margin: 1}", "preference_margin is set"),
        ("algo={loss: dpo} batch.samples_per_prompt=1", "of 2 or more"),
        ("algo={loss: dpo} staleness.overdue=split", "compares responses needs whole ones"),
        ("algo={advantage: remax} staleness.overdue=split", "remax needs whole ones"),
        ("algo={advantage: pairs}", "advantage is grpo"),
        ("algo={advantage: none}", "nothing to learn"),
        ("algo={teacher_coef: 0.5}", "no teacher to weigh"),
        ("algo={gamma: 0.9}", "with advantage=grpo"),
        ("algo={advantage: 'own.py:f', kl_reward_coef: 1}", "needs a built-in advantage"),
        ("algo={} critic.lr=1", "only algo.advantage=gae has a critic"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
    algo, _, more = settings.partition("} ")
    with pytest.raises(ConfigError, match=message):
        load_config(None, [algo + "}", more] if more else [algo])


@pytest.mark.slow
def test_a_reference_or_a_critic_must_fit_the_policy(task, tmp_path, monkeypatch):
    def check(folder):
        settings = [
            f"algo={{advantage: gae, kl_coef: 1, reference: {folder}}}",
            "critic.path=alike",
        ]
        return preflight(load_config(None, [*task, *settings]))

    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "alike", seed=1, max_position_embeddings=999)
    checked = check("alike")
    assert {x.folder for x in checked.model.companions.values()} == {str(tmp_path / "alike")}
    assert checked.config.critic.path == str(tmp_path / "alike")
    shutil.copytree("alike", "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    for folder, message in [
        (make_model(tmp_path / "deep", num_hidden_layers=3), "its layers is 3 and not 2"),
        (make_model(tmp_path / "words", known=WORDS[::-1]), "another vocabulary"),
        ("empty", "has no safetensors weights"),
        ("./absent", "there is no folder"),
    ]:
        with pytest.raises(ConfigError, match=f"^algo.reference: .*{message}"):
            check(folder)
