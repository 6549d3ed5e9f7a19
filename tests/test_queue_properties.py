"""The queue's promises, whatever the order of events and faults, at 2 and at 512 prompts a step."""

import random
from collections import Counter, defaultdict

import pyarrow.parquet as pq
import pytest

from asyncrl.wire.status import Phase
from tests.conftest import assert_sound
from tests.support.audit import read_jsonl, read_samples
from tests.support.simulated.replica import logprob_at, token_at
from tests.support.simulated.run import EVAL_ROWS, ROWS, Odds, SimulatedRun

RULES = ["wait", "split", "drop", "allow"]
RULE_SETS = [*([rule] for rule in RULES), RULES]
STEPS = 8
FAULTS = ["kill a replica", "crash", "stop", "retune", "resize"]
SIGN_OF_RULE = {
    "wait": "groups overdue",
    "split": "stragglers trained",
    "drop": "set aside: overdue",
    "allow": "tokens beyond the bound",
}

pytestmark = pytest.mark.usefixtures("no_fsync")


def staleness_of(chance, rules):
    max_lag = chance.choice([0, 1, 1, 1, 2, 3])
    every = chance.choice([1, 1, max_lag + 1])
    return [
        f"staleness.max_lag={max_lag}",
        f"staleness.publish_every={every}",
        f"staleness.lead={chance.choice(['auto', max_lag, chance.randint(every - 1, max_lag)])}",
        f"staleness.overdue={chance.choice(rules)}",
    ]


def strike(run, fault, rules):
    run.seen[fault] += 1
    if fault == "kill a replica":
        run.kill_a_replica()
    elif fault == "crash":
        run.start()
    elif fault == "retune":
        run.change(*staleness_of(run.chance, rules), f"learner.lr={run.chance.random()}")
    elif fault == "resize":
        run.change(f"rollout.replicas={run.config.rollout.replicas % 3 + 1}")
    else:
        run.stop()
        run.run_until()
        saved, run_step = dict(run.core.groups.by_id), run.step
        had_learner = run.learner.done
        run.start()
        if had_learner:  # a stop loses no step, and no group that the queue still had
            assert run.step == run_step
            assert saved.keys() <= run.core.groups.by_id.keys()


def live_through_faults(root, seed, prompts, rules, more=()):
    """Each of the faults strikes at a random step and moment."""
    chance = random.Random(seed)
    running = chance.choice([3, 16, 64] if prompts == 2 else [2 * prompts, 8 * prompts])
    settings = [
        f"run.steps={STEPS}",
        f"batch.prompts={prompts}",
        f"rollout.replicas={chance.randint(1, 3)}",
        f"rollout.max_running={running}",
        f"learner.pipeline_parallel={chance.randint(1, 2)}",
        f"learner.micro_batch_tokens={chance.choice([prompts, 4096])}",
        f"eval.every_steps={chance.choice([0, 2, 3] if prompts == 2 else [2, 3])}",
        f"checkpoint.every_steps={chance.randint(1, 3)}",
        "faults.max_repeats=1000",
        *staleness_of(chance, rules),
        *more,
    ]
    if prompts > 2:  # there is time for few seeds, so start where groups are most often overdue
        settings += ["staleness.max_lag=1", "staleness.publish_every=1", "rollout.replicas=3"]
        settings.append("staleness.lead=auto")
    rare = 0.1 / prompts**0.5
    odds = Odds(
        rare, 0.05, bad_reward=rare / 2, bad_prompt=rare / 2, skipped_step=0.1, slow_disk=0.7
    )
    run = SimulatedRun(root, settings, seed, odds)
    # A retune shows only if steps come before and after it.
    moments = {
        fault: range(2, STEPS - 2) if fault == "retune" else range(STEPS) for fault in FAULTS
    }
    for step, fault in sorted((chance.choice(moments[fault]), fault) for fault in FAULTS):
        run.run_until(lambda step=step: run.step >= step and chance.random() < 0.2)
        strike(run, fault, rules)
    assert run.run_until() is Phase.FINISHED, run.core.failure
    return run


def check_promises(run, rules, eval_samples=1):
    root, seen = run.folder.root, run.seen
    assert_sound(root, ROWS)
    ledger = read_jsonl(run.folder.ledger)
    assert sorted(entry["group"] for entry in ledger) == list(range(run.drawn))
    seen.update(f"set aside: {entry['reason']}" for entry in ledger)

    for sample in read_samples(root):  # the tokens trained are the tokens sampled
        assert sample["source"] == "made-up"
        assert sample["tokens"] == [
            token_at(sample["row"], n) for n in range(len(sample["tokens"]))
        ]
        assert sample["logprobs"] == list(map(logprob_at, sample["versions"]))
        lags = [sample["step"] - 1 - version for version in sample["versions"]]
        trained = [lag for lag, is_in in zip(lags, sample["loss_mask"], strict=True) if is_in]
        seen["tokens beyond the bound"] += sum(lag > sample["max_lag"] for lag in trained)
        seen["tokens at the bound"] += sum(0 < lag == sample["max_lag"] for lag in trained)
        seen["stragglers trained"] += sample["straggler"]
    assert "allow" in rules or not seen["tokens beyond the bound"]

    steps = read_jsonl(run.folder.metrics)
    seen["changes of the rate"] += len({row["lr"] for row in steps}) - 1
    for row in steps:  # queue and learner change at the same step
        assert row["staleness/max_lag"] == row["learner/max_lag"]
        seen["groups overdue"] += row["overdue/groups"]

    versions = [row["version"] for row in read_jsonl(run.folder.evals)]
    every = run.config.eval.every_steps
    assert sorted(versions) == (sorted({*range(0, STEPS, every), STEPS}) if every else [])
    for version in versions:
        rows = pq.read_table(run.folder.eval_samples / f"version-{version:06d}.parquet").to_pylist()
        assert [row["row"] for row in rows] == sorted([*range(EVAL_ROWS)] * eval_samples)
        assert {each for row in rows for each in row["versions"]} == {version}
        seen["evaluations"] += 1


@pytest.mark.parametrize("rules", RULE_SETS, ids="+".join)
@pytest.mark.parametrize(
    ("prompts", "seeds"),
    [
        (2, range(6)),
        pytest.param(2, range(6, 30), marks=pytest.mark.slow),
        pytest.param(512, range(1), marks=pytest.mark.slow),
    ],
    ids=["2", "2-more-seeds", "512"],
)
def test_the_promises_hold_through_every_fault(tmp_path, prompts, seeds, rules):
    seen = Counter()
    for seed in seeds:
        run = live_through_faults(tmp_path / str(seed), f"{seed} {rules}", prompts, rules)
        check_promises(run, rules)
        seen += run.seen
    wanted = [
        *FAULTS,
        "changes of the rate",
        "evaluations",
        "tokens at the bound",
        "set aside: reward_error",
    ]
    wanted += [SIGN_OF_RULE[rules[0]]] if len(rules) == 1 else []
    assert [name for name in wanted if not seen[name]] == [], "the test did not reach these"


@pytest.mark.parametrize(
    ("prompts", "seeds"), [(2, range(6)), pytest.param(512, range(1), marks=pytest.mark.slow)]
)
def test_a_reward_for_groups_sees_each_whole_through_every_fault(tmp_path, prompts, seeds):
    """The simulated reward is a response's share of the tokens of all that were scored with it."""
    rules, more = (
        ["wait", "drop", "allow"],
        ["reward.fn={fn: a.py:f, batch: group}", "eval.samples=3"],
    )
    seen = Counter()
    for seed in seeds:
        run = live_through_faults(tmp_path / str(seed), seed, prompts, rules, more)
        check_promises(run, rules, eval_samples=3)
        groups = defaultdict(list)
        for sample in read_samples(run.folder.root):
            groups[sample["group"]].append(sample)
        for path in run.folder.eval_samples.glob("*.parquet"):
            for sample in pq.read_table(path).to_pylist():
                groups[path.name, sample["row"]].append(sample)
        for samples in groups.values():
            lengths = [len(sample["tokens"]) for sample in samples]
            shares = [length / sum(lengths) for length in lengths]
            assert [sample["reward"] for sample in samples] == pytest.approx(shares)
        seen += run.seen
    assert seen["evaluations"] and seen["set aside: reward_error"]
