"""The order of the rows: shuffling, changing weights, and a user's own filter and sampler."""

import json
import random
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from asyncrl import load_config
from asyncrl.config import dump_config
from asyncrl.config.live import live_keys
from asyncrl.errors import ConfigError, RunError
from asyncrl.queue.cursor import DataCursor, GroupResult, Redraw
from asyncrl.queue.fork_cursor import cursor_for_fork
from asyncrl.queue.order import MixedOrder
from asyncrl.queue.resume import read_state
from asyncrl.queue.sampled_order import SampledOrder
from asyncrl.queue.state import pack_state
from asyncrl.records import changes, checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.tasks.data.mixture import Mixture
from asyncrl.wire.status import Phase
from tests.made_up.rollouts import stored_bytes
from tests.support.simulated.run import Odds
from tests.support.simulated.with_data import ROWS_OF, THREE_SOURCES, RunWithData, made_up_sources

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_fsync")]
OWN = Path(__file__).parent / "made_up" / "curriculum.py"
EXAMPLE = Path(__file__).parents[1] / "examples" / "middling_sampler.py"
IN_TURN = f"data.sampler={OWN}:InTurn"
ALL_ROWS = [(name, row) for name, rows in ROWS_OF.items() for row in rows]
MISHAPS = Odds(slow_response=0.1, bad_reward=0.02, bad_prompt=0.05, slow_disk=0.3)
SIZES = [(seed, 2, 30) for seed in range(6)] + [(0, 512, 3)]


def weights(*values):
    return [f"data.train.{n}.weight={json.dumps(value)}" for n, value in enumerate(values)]


def stop(run, step):
    run.run_until(lambda: run.step >= step)
    run.stop()
    assert run.run_until() is Phase.STOPPED
    return read_state(run.folder, run.step)


def through_mishaps(root, seed, prompts, steps, settings, change=lambda run: None):
    """Finish a run that is changed, killed, or stopped and resumed after some of its steps."""
    sizes = [f"run.steps={steps}", f"batch.prompts={prompts}", "batch.samples_per_prompt=2"]
    sizes += ["checkpoint.every_steps=2", "faults.max_repeats=99", "rollout.max_running=1024"]
    sizes += ["rollout.max_new_tokens=2"] if prompts > 2 else []
    run, chance = RunWithData(root, [*sizes, *settings], seed, MISHAPS), random.Random(seed)
    for step in range(1, steps, 3):
        run.run_until(lambda step=step: run.step >= step)
        change(run)
        mishap = chance.choice(["nothing", "kill", "stop"]) if prompts == 2 else "stop"
        if mishap == "stop":
            stop(run, step)
            change(run)
        if mishap != "nothing":
            run.start()
    return run.finish()


def assert_each_source_kept_its_order(rows, seed, shuffle=True):
    sizes = list(map(len, ROWS_OF.values()))
    for number, name in enumerate(ROWS_OF):
        alone = Mixture(sizes, [float(n == number) for n in range(3)], seed, shuffle)
        found = [(epoch, row) for source, epoch, row in rows if source == name]
        expected = map(alone.draw, range(len(found)))
        assert found == [(epoch, ROWS_OF[name][place]) for _, epoch, place in expected]


def assert_the_sampler_missed_nothing(run):
    count = len(ALL_ROWS)
    turns = [(n // count, *ALL_ROWS[n % count]) for n in range(len(run.rows()))]
    assert run.rows() == [(name, epoch, row) for epoch, name, row in turns]
    told = json.loads(read_state(run.folder, run.step).cursor.sampler_state)["told"]
    fates = Counter((x["source"], x["row"], x["reason"] or "kept") for x in run.ledger())
    assert Counter((source, row, fate) for source, row, _, fate in told) == fates
    return told


# Shuffling and weights


def test_without_shuffling_each_source_is_in_file_order(tmp_path):
    rows = RunWithData(tmp_path, ["data.shuffle=false", "run.steps=19"]).finish().rows()
    for name, numbers in ROWS_OF.items():
        assert [row for source, _, row in rows if source == name] == numbers * 2


@pytest.mark.parametrize(("seed", "prompts", "steps"), SIZES)
def test_no_change_of_weights_loses_or_repeats_a_row(tmp_path, seed, prompts, steps):
    chance, shuffle = random.Random(seed), seed % 3 != 2

    def change(run):
        values = [chance.choice([None, 1, 7.5]), *chance.choices([None, 0, 0.01, 1, 3], k=2)]
        run.change(*weights(*chance.sample(values, 3)))

    run = through_mishaps(tmp_path, seed, prompts, steps, [f"data.shuffle={shuffle}"], change)
    assert [entry["group"] for entry in run.ledger()] == list(range(run.drawn))
    assert_each_source_kept_its_order(run.rows(), run.config.run.seed, shuffle)


@pytest.mark.parametrize(
    ("values", "counts"),
    [((3, 0, None), {"a": 24, "c": 8}), ((None, 0, None), {"a": 10, "c": 22})],
)
def test_new_weights_apply_to_the_next_row_and_0_pauses_a_source(tmp_path, values, counts):
    run = RunWithData(tmp_path, ["run.steps=25"])
    run.run_until(lambda: run.step >= 3)
    first = run.drawn
    run.change(*weights(*values))
    assert Counter(name for name, *_ in run.finish().rows()[first : first + 32]) == counts


@pytest.mark.parametrize("first", [(None, None, None), (3.0, None, 2.0)])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_checkpoint_without_a_cursor_goes_on_from_its_count(tmp_path, first, is_changed):
    run = RunWithData(tmp_path, ["run.steps=20", *weights(*first)])
    older = replace(stop(run, 3), cursor=None)
    file = checkpoints.path_of(run.folder, run.step) / checkpoints.QUEUE
    file.write_bytes(stored_bytes(pack_state(older)))
    run.folder.marker.write_text(json.dumps({"identity": {"data.weights": first}}))
    if is_changed:
        run.change(*weights(1, 5, 1))
    run.start()
    rows = run.finish().rows()
    assert_each_source_kept_its_order(rows, run.config.run.seed)
    unchanged = map(Mixture([5, 3, 11], first, run.config.run.seed).draw, range(40))
    assert ([x[0] for x in rows] != ["abc"[x[0]] for x in unchanged]) == is_changed


def test_a_resume_with_the_first_command_keeps_a_weight_that_was_set(tmp_path):
    folder, first = RunFolder(tmp_path), load_config(None, [THREE_SOURCES])
    values = {"data.train.2.weight": 0.0}
    changes.record(folder, 4, values, first)
    folder.config.write_text(dump_config(changes.changed(first, values)))
    assert changes.kept_values(folder, first) == values
    assert changes.kept_values(folder, changes.changed(first, {"data.train.2.weight": 2})) == {}
    assert changes.kept_values(folder, load_config(None, ["data.train=[a]"])) == {}

    renamed, kept = (
        changes.changed(first, {"data.train.2.name": "new"}),
        {"data.train.new.weight": 0},
    )
    assert changes.kept_values(folder, renamed) == kept
    folder.config.write_text(dump_config(changes.changed(renamed, kept)))  # The run has resumed.
    assert changes.kept_values(folder, renamed) == kept


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (weights(0, 0, 0), "every source of data.train has the weight 0"),
        (weights(-1), "data.train.0.weight: .* greater than or equal to 0"),
        (["data.train.3.weight=1"], "there is no source 3"),
        ([IN_TURN, *weights(2)], "no source may have a weight"),
        ([IN_TURN, "data.shuffle=false"], "data.shuffle cannot be false"),
        (["filter.keep=some"], "use all, varied, range or file.py:function"),
        (["filter.keep=a.py:f", "filter.score=acc"], "filter.score has no effect"),
        (["filter.keep=a.py:f", "staleness.overdue=split"], "filter.keep needs whole ones"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, [THREE_SOURCES, *overrides])


def test_an_override_changes_one_source_although_yaml_repeats_it():
    config = load_config(None, ["data.train=[&x {path: a}, *x]", "data.train.1.weight=2"])
    assert [source.weight for source in config.data.train] == [None, 2]


def test_a_live_key_finds_the_source_that_an_override_finds():
    sources = "data.train=[{path: a, name: '1'}, {path: b, name: hard}, {path: c, name: v1.5}]"
    config = load_config(None, [sources])
    for given, place in {"0": 0, "1": 0, "hard": 1, "2": 2}.items():
        key = live_keys(config)[f"data.train.{given}.weight"]
        after = changes.changed(config, {key: 7})
        assert after.data.train[place].weight == after.value_of(key) == 7


# Forks


@pytest.mark.parametrize("settings", [[], [IN_TURN]])
def test_a_fork_redraws_the_rows_in_flight_and_then_goes_on(tmp_path, settings):
    whole = RunWithData(tmp_path / "whole", ["run.steps=20", *settings]).finish().rows()
    parent = RunWithData(tmp_path / "parent", ["run.steps=20", *settings])
    state, identity = stop(parent, 3), {"data.rows": ["same"], "run.seed": 0}
    assert state.groups
    order = parent.new_order()
    order.go_on_from(
        cursor_for_fork(state, identity, identity | {"data.shuffle": True}, order.sizes)
    )
    drawn = [order.next_row() for _ in range(len(whole) - len(parent.rows()))]
    rows = [("abc"[n], epoch, ROWS_OF["abc"[n]][place]) for n, epoch, place in drawn]
    assert rows == [row for row in whole if row not in parent.rows()]
    assert cursor_for_fork(state, identity, identity | {"data.rows": ["other"]}, []) == DataCursor()


def test_a_fork_of_an_older_checkpoint_finds_the_sources_although_they_have_moved(tmp_path):
    parent = RunWithData(tmp_path, ["run.steps=20", "batch.prompts=5"])
    state, sizes = stop(parent, 3), parent.new_order().sizes
    expected = cursor_for_fork(state, {}, {}, sizes).redraws
    assert len({redraw.source_number for redraw in expected}) > 1
    for group in state.groups:
        group.prompt = replace(group.prompt, source="moved", source_number=0)
    state.lacks_source_numbers = True
    assert cursor_for_fork(state, {}, {}, sizes).redraws == expected


@pytest.mark.parametrize("overdue", ["wait", "split"])
def test_a_forks_sampler_hears_of_each_choice_once(tmp_path, overdue):
    settings = ["run.steps=40", "batch.prompts=5", f"staleness.overdue={overdue}", IN_TURN]
    settings += ["staleness.max_lag=3", "staleness.lead=3"]
    identity, observed = {"data.sampler": "InTurn"}, []
    for seed in range(6):
        parent = RunWithData(tmp_path / str(seed), settings, seed, Odds(slow_response=0.1))
        order = parent.new_order()
        cursor = cursor_for_fork(stop(parent, 3), identity, identity, order.sizes)
        observed += cursor.observed
        order.go_on_from(cursor)
        for number, _, place in [order.next_row() for _ in cursor.redraws]:
            order.group_ended(GroupResult(number, ROWS_OF["abc"[number]][place], [], "kept"))
        state = json.loads(order.cursor().sampler_state)
        assert len(state["told"]) == state["chosen"]
    assert observed


def test_a_forks_row_waits_while_its_source_is_paused():
    order = MixedOrder(made_up_sources(), 0, True)
    order.go_on_from(DataCursor([Redraw(0, 5, 7)]))
    order.set_weights((0, 1, 1))
    assert {order.next_row().source_number for _ in range(9)} == {1, 2}
    order.set_weights(())
    assert order.next_row() == (0, 5, ROWS_OF["a"].index(7))


# A user's own filter


def test_a_users_filter_sees_the_row(tmp_path):
    run = RunWithData(tmp_path, [f"filter.keep={OWN}:keep_even_rows", "run.steps=9"]).finish()
    assert {(x["row"] % 2, x["reason"]) for x in run.ledger()} == {(0, None), (1, "filtered")}


@pytest.mark.parametrize(
    ("function", "message", "reason"),
    [
        ("keep_nothing", "kept none of the last 6 groups", "filtered"),
        ("keep_raises", "KeyError: 'level'", "filter_error"),
        ("keep_forgets_to_answer", "must return True or False, not None", "filter_error"),
    ],
)
def test_a_users_filter_can_end_the_run_which_saves_first(tmp_path, function, message, reason):
    settings = [f"filter.keep={OWN}:{function}", "filter.patience_steps=3", "run.steps=99"]
    run = RunWithData(tmp_path, settings)
    assert run.run_until() is Phase.FAILED
    assert message in run.core.failure
    assert checkpoints.latest_step(run.folder) == run.step
    assert {entry["reason"] for entry in run.ledger()} - {None} == {reason}


# A user's own sampler


@pytest.mark.parametrize(("seed", "prompts", "steps"), SIZES)
def test_a_sampler_misses_nothing_across_stops_and_restarts(tmp_path, seed, prompts, steps):
    overdue = ["wait", "drop", "split"][seed % 3]
    run = through_mishaps(tmp_path, seed, prompts, steps, [IN_TURN, f"staleness.overdue={overdue}"])
    told = assert_the_sampler_missed_nothing(run)
    assert {"kept", "prompt_too_long"} <= {fate for *_, fate in told}


def test_a_sampler_is_told_the_rewards_of_filtered_groups(tmp_path):
    settings = [IN_TURN, f"filter.keep={OWN}:keep_even_rows", "run.steps=4"]
    told = assert_the_sampler_missed_nothing(RunWithData(tmp_path, settings).finish())
    assert {(len(set(rewards)), fate) for *_, rewards, fate in told} == {
        (4, "kept"),
        (4, "filtered"),
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("choose raises", "LookupError: on purpose"),
        ("choose blocks", "choose() did not return within 1 s"),
        ("choose skipped", "returned ('a', 2). That source has no such row"),
        ("choose unnamed", "The sources are named a, b, c."),
        ("choose bare", "returned 3. It must return a source's name and a row's number."),
        ("observe raises", "observe(source, row, rewards, fate) failed"),
        ("state_dict raises", "state_dict() failed"),
        ("state_dict keys", "JSON, whose keys are text, not 1"),
    ],
)
def test_a_failed_sampler_ends_the_run_and_loses_nothing(tmp_path, monkeypatch, fault, message):
    monkeypatch.setenv("SAMPLER_FAULT", fault)
    settings = [IN_TURN, "run.steps=12", "checkpoint.every_steps=2", "rollout.max_running=64"]
    run = RunWithData(tmp_path, [*settings, f"faults.stall_s={2 if 'blocks' in fault else 600}"])
    assert run.run_until() is Phase.FAILED
    assert message in run.core.failure
    assert checkpoints.latest_step(run.folder) == run.step
    monkeypatch.delenv("SAMPLER_FAULT")
    run.start()
    assert_the_sampler_missed_nothing(run.finish())


def test_a_sampler_cannot_choose_a_row_that_is_too_long_forever():
    order = SampledOrder(made_up_sources(), load_config(None, [f"data.sampler={OWN}:Stubborn"]))
    order.go_on_from(DataCursor())
    order.group_ended(GroupResult(0, 0, [], "prompt_too_long"))
    with pytest.raises(RunError, match="last 1000 choices were all known to be prompt_too_long"):
        [order.next_row() for _ in range(1000)]


def test_a_sampler_sees_rows_by_their_numbers_in_the_file():
    rows = made_up_sources()["a"]
    assert (len(rows), list(rows), rows[7]) == (5, [0, 1, 3, 4, 7], {"id": "a7"})
    assert not any(number in rows for number in (2, 8, -1, 2**70, 3.0, "3"))


def test_the_sampler_in_the_docs_repeats_unsolved_rows(tmp_path):
    page = (EXAMPLE.parents[1] / "docs" / "curriculum.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(class .*?)```", page, re.DOTALL)[1])
    run = RunWithData(
        tmp_path / "run", [f"data.sampler={tmp_path}/mine.py:UntilSolved", "run.steps=20"]
    )
    stop(run, 3)
    run.start()
    rows = run.finish().rows()
    assert len(set(rows)) == 40
    assert len({(source, row) for source, _, row in rows}) <= 6  # No made-up reward reaches 1.


def test_the_example_prefers_rows_of_middling_success():
    sampler = runpy.run_path(str(EXAMPLE))["Middling"](made_up_sources(), 0)
    for name, row in ALL_ROWS:
        sampler.observe(name, row, {"a": [0, 1], "b": [0, 0], "c": [1, 1]}[name], "kept")
    assert Counter(sampler.choose()[0] for _ in range(200))["a"] > 140  # It has 5 rows of 19.


# Preflight


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("filter.keep", "keep_takes_too_little", "must take (rewards, scores, row)"),
        ("filter.keep", "keep_is_async", "a plain function"),
        ("data.sampler", "OnlyChooses", "lacks state_dict, load_state_dict"),
        ("data.sampler", "TakesNoSeed", "__init__(sources, seed) failed"),
        ("data.sampler", "NeedsRewards", "ZeroDivisionError"),
        ("data.sampler", "HoldsASet", "set is not JSON serializable"),
    ],
)
def test_preflight_refuses_code_that_cannot_work(cli, task, key, name, message):
    code, _, error = cli("check", *task, f"{key}={OWN}:{name}")
    assert (code, message in error) == (2, True), error


@pytest.mark.parametrize(
    ("name", "warns"), [(f"{OWN}:Forgetful", True), (f"{EXAMPLE}:Middling", False)]
)
def test_preflight_warns_of_a_state_that_does_not_restore_the_sampler(cli, task, name, warns):
    code, text, _ = cli("check", *task, f"data.sampler={name}", "data.max_prompt_tokens=8")
    assert (code, "chooses other rows after load_state_dict" in text) == (0, warns)
