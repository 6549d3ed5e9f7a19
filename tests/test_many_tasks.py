"""Sources with their own `reward` and `env`, up to the start of a run, and in its records."""

import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from asyncrl import ConfigError, load_config
from asyncrl.commands.bench import for_benchmark
from asyncrl.commands.report.examples import examples_of
from asyncrl.commands.report.reading import _some_responses
from asyncrl.commands.report.settings import settings_of
from asyncrl.config import dump_config
from asyncrl.config.load import as_overrides
from asyncrl.launch.preflight import preflight
from asyncrl.launch.preflight.resolve import resolve_names
from asyncrl.queue.cursor import DataCursor
from asyncrl.queue.groups import Finished
from asyncrl.queue.prompts import DataWorkload
from asyncrl.queue.repeated_failures import RepeatedFailures
from asyncrl.queue.source_numbers import restore_source_numbers
from asyncrl.queue.state import QueueState
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.step import source_metrics
from asyncrl.records.samples import write_samples
from asyncrl.records.sinks import without_secrets
from asyncrl.rollout.main import start_runners
from asyncrl.run import lay_out
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from asyncrl.wire.messages import Scored
from tests.made_up.rollouts import new_queue

CODE = '''
def length(response, level=None): return len(response) * (level or 1)
def rank(completions): return list(range(len(completions)))
def look_up(word: str) -> str:
    """Look a word up."""
    return word
class Game:
    def reset(self, row): return "w1"
    def step(self, action): return "w2", row_reward, True
row_reward = 0.5
async def agent(row, base_url, api_key): return 1
'''
OWN = "{name: own, path: bare.jsonl, reward: {fn: 'code.py:length'}}"
GAME = "{name: game, path: seeds.jsonl, env: {fn: 'code.py:Game'}}"
PLAIN = "{name: plain, path: sums.jsonl}"


@pytest.fixture
def given(task, task_folder, tmp_path, monkeypatch):
    """Return the overrides for these training sources, in a run that sets no reward."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code.py").write_text(CODE)
    rows = {"sums": {"prompt": "w1", "answer": "3"}, "bare": {"prompt": "w2"}, "seeds": {"seed": 1}}
    for name, row in rows.items():
        (tmp_path / f"{name}.jsonl").write_text((json.dumps(row) + "\n") * 3)
    common = [f"model.path={task_folder / 'model'}", "run.device=cpu", "run.dir=run"]
    return lambda *sources: [*common, f"data.train=[{', '.join(sources)}]"]


def rewards_of(config):
    return [task.reward.fn.rpartition(":")[2] for task in config.tasks()]


@pytest.mark.slow
def test_each_source_is_checked_for_its_own_needs(given, cli):
    code, text, _ = cli("check", *given(PLAIN, OWN, GAME))
    assert code == 0
    for line in ("math for plain", "code.py:length for own", "env for game", "Game for game"):
        assert line in text
    assert "The references of 3 rows of plain score 1" in text


def test_the_default_reward_follows_each_sources_env_after_a_resume_too(given, tmp_path):
    config = resolve_names(load_config(None, given(PLAIN, OWN, GAME)))
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    for again in (load_config("saved.yaml"), load_config(None, as_overrides(config))):
        assert rewards_of(resolve_names(again)) == ["math", "length", "env"]
    assert config.data.train[2].env.fn == f"{tmp_path}/code.py:Game"


def test_an_empty_section_replaces_the_runs(given):
    sources = given("{name: one, path: sums.jsonl, env: {}}", PLAIN)
    assert rewards_of(load_config(None, [*sources, "env.fn=code.py:Game"])) == ["math", "env"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train.own.reward.fn=math", "In the source own: "),
        ("data.train.own.reward.fn=env", "In the source own: reward.fn is env"),
        ("data.train.own.reward.args.depth=1", "does not take depth"),
        ("data.train.own.reward.timeout=1", "Did you mean reward.timeout_s"),
        ("data.train.game.env.fn=absent.py:Game", "In the source game: env.fn: there is no file"),
        ("data.train.third.weight=1", "there is no source third, only own, game"),
        ("data.eval=bare.jsonl", "although every training source has its own"),
    ],
)
def test_a_bad_section_is_refused_with_its_source(given, cli, override, message):
    code, _, error = cli("check", *given(OWN, GAME), override)
    assert (code, message in error) == (2, True), error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (["data.eval=sums.jsonl"], "uses the run's reward and env sections"),
        (["reward.timeout_s=5"], "The run's reward section is not used"),
        (["reward.fn=exact", "data.train.0.reward.fn=null"], "that source's reward is math"),
        (["env.agent=code.py:agent", "data.prompt_template={{ content }}"], "does not reach"),
    ],
)
def test_what_may_be_unintended_is_warned_of(given, overrides, warning):
    source = "{path: sums.jsonl, reward: {fn: 'code.py:length'}}"
    assert warning in " ".join(preflight(load_config(None, given(source) + overrides)).warnings)


def test_an_override_changes_one_source_of_those_that_share_an_anchor(given):
    sources = given("{name: a, path: x, reward: &r {fn: exact}}", "{path: y, reward: *r}", "z")
    overrides = ["data.train.a.reward.fn=a.py:f", "data.train.2.reward.fn=regex"]
    config = load_config(None, [*sources, *overrides, "data.train.1.name=007"])
    assert (rewards_of(config), config.data.train[1].name) == (["f", "exact", "regex"], "007")


def test_only_a_training_sources_sections_rule_out_splitting_and_bench(given):
    grouped = "{path: bare.jsonl, reward: {fn: [{fn: 'code.py:rank', batch: group}]}}"
    with pytest.raises(ConfigError, match="batch: group"):
        load_config(None, [*given(PLAIN, grouped), "staleness.overdue=split"])
    with pytest.raises(ConfigError, match="not episodes"):
        for_benchmark(load_config(None, given(PLAIN, GAME)))
    held_out = [f"data.eval=[{grouped}, {GAME}]", "staleness.overdue=split"]
    assert for_benchmark(load_config(None, given(PLAIN) + held_out)).data.eval is None


@pytest.mark.slow
def test_tools_reach_only_their_own_sources_prompts(given, monkeypatch):
    # All rows but the first are left for the queue to render.
    monkeypatch.setattr("asyncrl.tasks.data.prepare.TOKENISED_CHARACTERS", {"small": 0})
    tooled = "{name: tooled, path: sums.jsonl, env: {tools: ['code.py:look_up']}}"
    settings = [*given(PLAIN, tooled), "rollout.max_new_tokens=8", f"data.eval=[{tooled}]"]
    checked = preflight(load_config(None, settings))
    assert [each.untokenised for each in checked.train] == [2, 2]
    checked.folder.root.mkdir()
    lay_out(checked)
    spec = SimpleNamespace(model=checked.model)
    data = DataWorkload(SimpleNamespace(config=checked.config, folder=checked.folder, spec=spec))
    prompts = [table[place] for table in [*data._train, *data.eval_sets] for place in range(3)]
    kinds = sorted({(prompt.source_number, len(prompt.tokens)) for prompt in prompts})
    assert [number for number, _ in kinds] == [0, 1, 2]
    assert kinds[0][1] < kinds[1][1] == kinds[2][1]

    def tools_identity(*overrides):
        return preflight(load_config(None, [*overrides, "run.dir=other"])).identity["env.tools"]

    of_the_run = tools_identity(*given(PLAIN), "env.tools=[code.py:look_up]")
    assert checked.identity["env.tools"] != of_the_run == tools_identity(*given(tooled))


@pytest.mark.slow
def test_equal_sections_share_their_workers_and_all_are_closed(given):
    twin = OWN.replace("own", "twin")
    checked = preflight(load_config(None, [*given(OWN, GAME, twin), f"data.eval=[{GAME}]"]))
    checked.folder.root.mkdir()
    lay_out(checked)
    role = SimpleNamespace(config=checked.config, folder=checked.folder)
    role.spec, role.heartbeat = SimpleNamespace(model=checked.model), SimpleNamespace(say=print)
    before = set(psutil.Process().children())
    with ExitStack() as stack:
        own, game, same, held_out = start_runners(role, stack)
        assert (own, game) == (same, held_out)
        assert own.rewards is not game.rewards
        assert (own.episodes is None, game.episodes is None) == (True, False)
    assert psutil.wait_procs(set(psutil.Process().children()) - before, timeout=20)[1] == []


@pytest.mark.slow
def test_score_lets_a_rows_source_choose_its_reward(given, cli, tmp_path):
    rows = [
        {"source": "own", "response": "four"},
        {"source": "plain", "response": "3", "answer": "3"},
        {"source": "own", "response": "so"},
        {"response": "4", "answer": "3"},
    ]
    (tmp_path / "said.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    exact = "{name: plain, path: sums.jsonl, reward: {fn: exact}}"
    code, _, error = cli("score", "said.jsonl", *given(OWN, exact))
    assert (code, "a column source with one of own, plain" in error) == (2, True)
    code, text, notes = cli("score", "said.jsonl", *given(OWN, PLAIN), "reward.fn=exact")
    assert [json.loads(line)["reward"] for line in text.splitlines()] == [4, 1, 2, 0]
    assert "2 rows get the reward of own" in notes and "1 rows get the reward of the run" in notes


def test_a_moved_run_finds_its_sources_code(given, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    shutil.copy("code.py", old)
    settings = [*given(OWN.replace("code.py", "old/code.py")), "run.dir=old"]
    (old / "config.yaml").write_text(dump_config(resolve_names(load_config(None, settings))))
    (old / "run.json").write_text('{"format": 1, "identity": {}}')
    old.rename("new")
    (task, *_) = load_config("new/config.yaml").tasks()
    assert task.reward.fn == f"{tmp_path}/new/code.py:length"


def test_neither_wandb_nor_the_reports_names_get_a_sources_sections(given, tmp_path):
    def run(key, seed):
        source = f"{{path: x, reward: {{fn: 'http://127.0.0.1/?{key}'}}, env: {{fn: {key}}}}}"
        config = load_config(None, [*given(source), f"data.eval=[{source}]", f"run.seed={seed}"])
        return SimpleNamespace(config=config, folder=RunFolder(tmp_path / f"{len(key)}-seed{seed}"))

    runs = [run(key, seed) for key in ("secret", "secret2") for seed in (0, 1)]
    shown = without_secrets(runs[0].config)
    assert (shown["data"]["eval"][0]["path"], "secret" in json.dumps(shown)) == ("x", False)
    assert [setting.name for setting in settings_of(runs)] == ["6", "7"]


def group_of(number, source, *rewards, **fields):
    prompt = Prompt("an earlier label", number, Ints([3]), "{}", source_number=source)
    return Group(number, 0, 1, prompt, [Trajectory(reward=x, **fields) for x in rewards])


@pytest.mark.slow
@pytest.mark.parametrize(("is_older", "numbers"), [(True, [1, 0, 1] * 2), (False, [0] * 6)])
def test_an_older_checkpoints_groups_find_their_sources(given, is_older, numbers):
    checked = preflight(load_config(None, given(PLAIN, OWN)))
    checked.folder.root.mkdir()
    lay_out(checked)
    groups, cursor = [group_of(number, 0) for number in range(6)], DataCursor(weights=(1.0, 2.0))
    state = QueueState(groups=groups, cursor=cursor, lacks_source_numbers=is_older)
    restore_source_numbers(state, checked.config, checked.folder)
    assert [group.prompt.source_number for group in groups] == numbers


def test_only_the_source_with_a_group_reward_has_its_groups_scored_whole(given):
    grouped = "{path: bare.jsonl, reward: {fn: [{fn: 'code.py:rank', batch: group}]}}"
    queue = new_queue(load_config(None, given(PLAIN, grouped)))
    queue.scheduler.replica_serves("replica", 0)
    tasks = [task for _, task in queue.dispatch() if task.group < 2]
    queue.by_id[1].prompt = replace(queue.by_id[1].prompt, source_number=1)
    ended = []
    for task in tasks:
        task.so_far.finish = "stop"
        ended.append(queue.add_score(Scored(task.lease, 0, None if task.group else 1.0, None)))
    assert [(each.group.id, each.reason) for each in ended if each] == [(0, None)]
    assert [request.prompt.row for _, request in queue.to_score] == [1]


def test_a_straggler_counts_for_its_sources_reward_but_not_for_its_share():
    groups = [group_of(0, 0, 1, 0), group_of(1, 1, 4), group_of(2, 1, 2, straggler=True)]
    assert source_metrics(groups, ["a", "b", "c"]) == {
        "reward/by_source/a": 0.5,
        "reward/by_source/b": 3,
        "share/by_source/a": 0.5,
        "share/by_source/b": 0.5,
        "share/by_source/c": 0,
    }


@pytest.mark.parametrize("prompts", [2, 512])
@pytest.mark.parametrize("works_every", [10, None])
def test_a_source_that_always_fails_ends_the_run(given, prompts, works_every):
    """A tenth of the groups are the rare source's. Its failures end before all other groups."""
    config = load_config(None, [*given(PLAIN, OWN), f"batch.prompts={prompts}"])
    failures, groups = RepeatedFailures(config, str), []
    for number in range(1000):
        is_rare = number % 10 == 0
        fails = is_rare and not (works_every and number % (10 * works_every) == 0)
        groups.append(Finished(group_of(number, int(is_rare)), "reward_error" * fails or None, "!"))
    assert not any(failures.group_ended(each) for each in groups if each.reason)
    reasons = [failures.broken_source(each.group for each in groups if not each.reason)]
    assert not any(failures.group_ended(each) for each in groups if not each.reason)
    reasons.append(failures.broken_source([]))
    if works_every:
        assert reasons == [None, None]
    else:
        assert all("20 groups of own in a row" in x and x.endswith("error:\n!") for x in reasons)


@pytest.mark.slow
def test_the_report_measures_an_episode_as_one_response(task, task_folder, tmp_path):
    def sequence(length, *further):
        made = Trajectory(reward=1.0, further=list(further))
        made.extend([5] * length, [-1.0] * length, 0)
        return made

    group, path = group_of(0, 0), tmp_path / "step.parquet"
    group.trajectories = [sequence(2, sequence(3), sequence(4)), sequence(1)]
    write_samples(path, 1, [group])
    assert [len(mask) for _, mask in _some_responses(path, 0)[1]] == [9, 1]
    folder = SimpleNamespace(samples_of=lambda _: path, model_files=task_folder / "model")
    shown = examples_of(SimpleNamespace(folder=folder, last_step=1))
    assert [x.about for x in shown] == [f"an earlier label, sequence {n} of 3" for n in (1, 2, 3)]
    pq.write_table(pq.read_table(path).drop(["sequence"]), path)
    assert [len(mask) for _, mask in _some_responses(path, 0)[1]] == [2, 3, 4, 1]
