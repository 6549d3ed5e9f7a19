"""The planner, against cases that can be worked by hand."""

import json
import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest

from asyncrl import ConfigError, load_config
from asyncrl.commands.plan import show
from asyncrl.commands.plan.costs import GPUS, Costs, estimate_costs
from asyncrl.commands.plan.fit import fit_costs
from asyncrl.commands.plan.host import host_warnings
from asyncrl.commands.plan.memory import LearnerFit
from asyncrl.commands.plan.outcome import Choice
from asyncrl.commands.plan.search import forecast, gpu_splits
from asyncrl.commands.plan.simulate import simulate
from asyncrl.commands.plan.workload import GroupShape, draw_workload
from asyncrl.records.folder import RunFolder
from benchmarks.planner import HEAVY_TAIL, PLAIN_COSTS, QWEN3_30B

SMALL = ["batch={prompts: 1, samples_per_prompt: 2}"]
EVEN = [GroupShape(10, [100, 100])]


def step_s(max_lag, workload=EVEN, **costs):
    known = {"decode_step_s": 0.01, "decode_token_s": 0, "context_token_s": 0, "train_token_s": 0}
    choice = Choice(1, 1, max_lag, "wait", lead=max_lag)
    return simulate(load_config(None, SMALL), Costs(**known | costs), workload, choice, 12).step_s


def test_at_lag_zero_the_parts_add_up():
    costs = {"decode_token_s": 1e-3, "context_token_s": 1e-5, "prefill_token_s": 0.01}
    costs |= {
        "train_token_s": 0.01,
        "update_s": 0.3,
        "publish_s": 0.2,
        "fetch_s": 0.4,
        "load_s": 0.5,
    }
    sampling = 100 * (0.01 + 2e-3 + 2 * 60 * 1e-5) + 10 * 0.01
    assert step_s(0, **costs) == pytest.approx(sampling + 210 * 0.01 + 1.4)


def test_with_lag_the_slower_side_sets_the_pace():
    assert step_s(1, train_token_s=0.01) == pytest.approx(2.1)
    assert step_s(
        1, [GroupShape(10, [100, 100], has_signal=False)], train_token_s=0.01
    ) == pytest.approx(0.5)


def test_a_full_cache_makes_responses_wait():
    # Both run to 65 tokens. Then one ends alone, and the other is computed again.
    assert step_s(0, cache_tokens=150) == pytest.approx(0.65 + 2 * 0.35)
    assert step_s(0, cache_tokens=150, prefill_token_s=0.01) == pytest.approx(1.35 + 0.1 + 0.65)


def test_a_fixed_state_takes_cache_but_no_prefill():
    # With 25 tokens' worth each, the responses meet the limit where they meet 150 without.
    costs = {"cache_tokens": 200, "state_tokens": 25, "prefill_token_s": 0.01}
    assert step_s(0, **costs) == pytest.approx(1.35 + 0.1 + 0.65)


def test_an_update_costs_a_prefill_of_what_is_running():
    uneven = [GroupShape(0, [100, 100]), GroupShape(0, [300, 300])]
    assert step_s(2, uneven, prefill_token_s=1e-3) > 1.05 * step_s(2, uneven)


def test_what_each_rule_costs_on_a_heavy_tail():
    config = load_config(None, ["batch.prompts=16", "rollout.max_new_tokens=16000"])
    workload, costs = draw_workload(config, HEAVY_TAIL, 161), Costs(7e-3, 35e-6, 19e-9, 1e-4)
    assert statistics.mean(sum(x.lengths) / 8 for x in workload) == pytest.approx(581, rel=0.03)
    wait, split, drop, allow = (
        simulate(config, costs, workload, Choice(12, 4, 4, rule, lead=4), steps=40)
        for rule in ("wait", "split", "drop", "allow")
    )
    assert [len(x.lags) > 5 for x in (wait, split, drop, allow)] == [False, False, False, True]
    assert [x.prompts_lost > 0 for x in (wait, split, drop, allow)] == [False, False, True, False]
    assert wait.tokens_wasted == allow.tokens_wasted == 0 < split.tokens_wasted < drop.tokens_wasted
    assert wait.tokens_per_s < 0.7 * split.tokens_per_s
    assert drop.length_ratio < 0.97


@pytest.mark.parametrize(
    ("chunk", "tokens_per_s", "fetch_s", "warning"),
    [
        (256, 1e5, 1.0, None),
        (1, 2e4, 1.0, "HTTP process"),
        (256, 1e5, 9.0, "9.0 s to reach the replicas"),
        (64, 5e6, 1.0, "The queue needs"),
    ],
)
def test_the_planner_names_the_host_work_that_limits_a_run(chunk, tokens_per_s, fetch_s, warning):
    config = load_config(None, [*SMALL, f"rollout={{engine: sglang, chunk_tokens: {chunk}}}"])
    outcome = simulate(config, PLAIN_COSTS, EVEN, Choice(1, 1, 0, "wait"), 2)
    choice = replace(outcome.choice, replicas=1 + int(tokens_per_s / 5e4))
    outcome = replace(outcome, choice=choice, tokens_per_s=tokens_per_s, step_s=10.0)
    found = host_warnings(config, fetch_s, outcome)
    assert [warning in text for text in found] == [True] * bool(warning)


def test_many_short_responses_load_the_queue_more_than_a_few_long_ones():
    outcome = simulate(load_config(None, SMALL), PLAIN_COSTS, EVEN, Choice(1, 1, 0, "wait"), 2)
    outcome = replace(outcome, tokens_per_s=5e5, step_s=2.0)

    def warnings(prompts):
        config = load_config(None, [f"batch={{prompts: {prompts}, samples_per_prompt: 8}}"])
        return host_warnings(config, 0.1, outcome)

    assert not warnings(16)
    assert ["The queue needs" in text for text in warnings(512)] == [True]


def test_more_ranks_publish_sooner_and_more_cores_stage_sooner():
    def costs(*settings):
        return estimate_costs(load_config(None, list(settings)), QWEN3_30B, GPUS["h200"])

    few, many = costs("learner.data_parallel=2"), costs("learner.data_parallel=8")
    assert few.publish_s == pytest.approx(4 * many.publish_s)
    assert costs("learner.data_parallel=8", "slurm.cpus_per_gpu=8").fetch_s < many.fetch_s


def test_splits_fit_the_gpus_and_the_experts():
    layout = ["learner={tensor_parallel: 2, pipeline_parallel: 2, expert_parallel: 8}"]
    splits = gpu_splits(load_config(None, [*layout, "rollout.tensor_parallel=4"]), 130)
    assert splits == [(28, 4), (24, 8), (20, 12), (16, 16), (8, 24)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "unfit"), [(8, 1), pytest.param(32, 4, marks=pytest.mark.extended)]
)
def test_on_a_heavy_tail_the_planner_recommends_waiting_under_a_loose_bound(gpus, unfit):
    sizes = [f"batch.prompts={2 * gpus}", "rollout={max_new_tokens: 16000, max_running: 256}"]
    config = load_config(None, sizes)
    fit = SimpleNamespace(unfit_among=lambda counts: [unfit], holds_state=lambda copies: False)
    found = forecast(config, PLAIN_COSTS, draw_workload(config, HEAVY_TAIL, 161), gpus, fit)
    assert (min(x.choice.data_parallel for x in found.choices), found.configured) == (
        2 * unfit,
        None,
    )
    best = found.recommended
    assert (best.choice.overdue, best.tokens_wasted) == ("wait", 0)
    assert best.mean_lag <= 4.5 < 16 < best.choice.max_lag
    assert best.tokens_per_s >= (12 if gpus == 32 else 6) * found.synchronous.tokens_per_s
    tried = show.as_json(found)["choices"]
    for key in ("lead", "max_lag", "publish_every", "max_running", "overdue", "replicas"):
        assert len({choice[key] for choice in tried}) > 2, key
    short, full = (show.as_text(config, found, [], in_full) for in_full in (False, True))
    faster = replace(best, tokens_per_s=9 * best.tokens_per_s)
    hint = show.as_text(config, replace(found, choices=[faster]), [], in_full=False)
    assert "would be 9.0 times as fast" in "".join(hint)
    assert len(full) - len(short) == len(tried) + 1
    assert f"does not fit its GPUs at learner.data_parallel={unfit}." in "".join(short)


def test_layouts_whose_learner_does_not_fit_are_left_out(tmp_path):
    from transformers import Qwen2Config

    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    Qwen2Config(**shape, num_attention_heads=28, num_key_value_heads=4).save_pretrained(tmp_path)

    def fit(gpu, *settings):
        return LearnerFit.of(load_config(None, [f"model.path={tmp_path}", *settings]), gpu, 256)

    # Its 7.6 billion parameters take 42 GiB, and Adam 85 GiB more, which copies can share.
    shared = [
        "learner={micro_batch_tokens: 1024, megatron_args: {use_distributed_optimizer: true}}"
    ]
    assert fit(GPUS["h100"], *shared).unfit_among([1, 2, 4, 8]) == [1, 2]
    assert fit(None, *shared, "cluster.gpu_memory_gb=100").unfit_among([1, 2, 4]) == [1]
    assert fit(None) is fit(GPUS["h100"], "cluster.gpu_memory_gb=0") is None
    with pytest.raises(ConfigError, match="No split of these GPUs fits the learner"):
        fit(GPUS["h100"]).unfit_among([1, 8])


def test_a_fit_finds_the_costs_behind_a_timeline(tmp_path):
    spans = [
        {"activity": "updating", "seconds": 3},
        {"activity": "loading", "seconds": 1, "fetch_s": 2},
    ]
    for n in range(1, 9):
        counts = {
            "decode_steps": n,
            "tokens": n**2,
            "context_tokens": n**3,
            "prefill_tokens": n % 3,
        }
        seconds = 5 * n + 4 * n**2 + 3 * n**3 + 2 * (n % 3)
        spans.append({"activity": "sampling", "seconds": seconds} | counts)
        spans.append({"activity": "training", "seconds": 1 + 7 * n, "tokens": n, "pairs": n**2})
    folder = RunFolder(tmp_path)
    folder.timeline.write_text("".join(json.dumps(span | {"end_s": 9}) + "\n" for span in spans))
    folder.metrics.write_text('{"time_s": 1}\n' * 3)
    folder.config.write_text("{model: {path: a}, data: {train: b}, learner: {data_parallel: 2}}")
    costs = fit_costs(folder)
    sampling = [
        costs.decode_step_s,
        costs.decode_token_s,
        costs.context_token_s,
        costs.prefill_token_s,
    ]
    assert sampling == pytest.approx([5, 4, 3, 2])
    assert (costs.train_round_s, costs.train_token_s, costs.fetch_s) == pytest.approx((1, 14, 2))


@pytest.mark.slow
def test_the_command_ends_with_overrides_that_work(cli, task, tmp_path):
    (tmp_path / "lengths.txt").write_bytes("3, 12\r\n\r\n[5, 6, 7, 8]\r\n".encode("utf-16"))
    code, text, _ = cli("plan", *task, "--costs=H100", "--lengths=lengths.txt", "--gpus=2")
    assert (code, "Simulated" in text, "estimated from" in text) == (0, True, True)
    config = load_config(None, [*task, *text.splitlines()[-1].split()])
    assert config.rollout.replicas + config.learner.ranks == 2
    assert (text.startswith("Recommended: "), len(text.splitlines()) < 30) == (True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--costs=h1000", "--lengths=p50=4,p90=9"], "one of a100"),
        (["--costs=costs.json"], "Give --lengths"),
        (["--costs=bad.txt", "--lengths=p50=4,p90=9"], "does not hold costs"),
        (["--costs=costs.json", "--lengths=p50=9,p90=4"], "quantiles that rise"),
        (["--costs=costs.json", "--lengths=p50=9,p100=20"], "quantiles look like"),
        (["--costs=costs.json", "--lengths=bad.txt"], "line 2 of bad.txt"),
        (["--costs=costs.json", "--lengths=absent"], "is no run"),
        (["--costs=."], "is not a run's folder"),
        (
            ["--costs=costs.json", "--lengths=p9=4,p50=9", "--gpus=2", "rollout.tensor_parallel=2"],
            "3 GPUs",
        ),
    ],
)
def test_bad_input(cli, tmp_path, options, message):
    names = ["decode_step_s", "decode_token_s", "context_token_s", "train_token_s"]
    (tmp_path / "costs.json").write_text(json.dumps(dict.fromkeys(names, 1)))
    (tmp_path / "bad.txt").write_text("1 2\n3.5\n")
    code, _, error = cli("plan", *options)
    assert (code, message in error) == (2, True), error
