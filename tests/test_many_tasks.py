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
from asyncrl.commands.report import by_name
from asyncrl.commands.report.examples import examples_of
from asyncrl.commands.report.progress import RunProgress
from asyncrl.commands.report.reading import _some_responses
from asyncrl.commands.report.settings import settings_of
from asyncrl.config import dump_config
from asyncrl.config.load import as_overrides
from asyncrl.launch.preflight import preflight
from asyncrl.launch.preflight.resolve import resolve_names
from asyncrl.launch.slurm.script import _mounts
from asyncrl.queue.cursor import DataCursor
from asyncrl.queue.groups import Finished
from asyncrl.queue.prompts import DataWorkload
from asyncrl.queue.repeated_failures import RepeatedFailures
from asyncrl.queue.source_numbers import restore_source_numbers
from asyncrl.queue.state import QueueState
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.step import batch_metrics, source_metrics
from asyncrl.records.samples import write_samples
from asyncrl.records.sinks import _points, without_secrets
from asyncrl.rollout.main import start_runners
from asyncrl.run import lay_out
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from asyncrl.wire.messages import Scored
from tests.made_up.rollouts import new_queue
from tests.support.images import make_image_task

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


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        ("env.mcp=['http://127.0.0.1/mcp?key=secret#']", ["0", "1"]),
        ("env.mcp=['server.py --key secret#']", ["0", "1"]),
        ("reward.fn=http://127.0.0.1/secret#", ["0", "1"]),
        ("reward.args.key=secret#", ["0", "1"]),
        ("reward.fn=mine.py:f#", ["fn=mine.py:f0", "fn=mine.py:f1"]),
    ],
)
def test_the_reports_names_hold_no_url_or_argument_of_a_reward_or_env(tmp_path, setting, names):
    def run(number, seed):
        config = load_config(None, [setting.replace("#", number), f"run.seed={seed}"])
        return SimpleNamespace(config=config, folder=RunFolder(tmp_path / f"{number}-seed{seed}"))

    runs = [run(number, seed) for number in "01" for seed in (0, 1)]
    assert [each.name for each in settings_of(runs)] == names
    assert "secret" not in json.dumps(without_secrets(runs[0].config))


@pytest.mark.slow
def test_an_agent_is_refused_on_images(given, cli, tmp_path):
    settings = make_image_task(tmp_path / "pictured", "qwen3_vl")
    code, _, error = cli("check", *settings, "env.agent=code.py:agent")
    assert (code, "has images, and an agent can send only text" in error) == (2, True), error


def test_a_container_gets_the_folders_of_all_code(given, tmp_path):
    for name in ("source", "filter", "algo"):
        (tmp_path / name).mkdir()
        shutil.copy("code.py", name)
    code = [f"filter.keep={tmp_path}/filter/code.py:f", f"algo.advantage={tmp_path}/algo/code.py:f"]
    source = OWN.replace("code.py", f"{tmp_path}/source/code.py")
    mounts = _mounts(load_config(None, given(source) + code))
    assert {f"{tmp_path}/{x}:{tmp_path}/{x}" for x in ("source", "filter", "algo")} <= set(mounts)


def group_of(number, source, *rewards, **fields):
    prompt = Prompt("an earlier label", number, Ints([3]), "{}", source_number=source)
    return Group(number, 0, 1, prompt, [Trajectory(reward=x, **fields) for x in rewards])


@pytest.mark.parametrize(("is_older", "numbers"), [(True, [1, 0, 1] * 2), (False, [0] * 6)])
def test_an_older_checkpoints_groups_find_their_sources(is_older, numbers):
    groups, cursor = [group_of(number, 0) for number in range(6)], DataCursor(weights=(1.0, 2.0))
    state = QueueState(groups=groups, cursor=cursor, lacks_source_numbers=is_older)
    restore_source_numbers(state, [3, 3])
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
    """A tenth of the groups are the rare source's. Its failures end before the other groups."""
    config = load_config(None, [*given(PLAIN, OWN), f"batch.prompts={prompts}"])
    failures, reasons = RepeatedFailures(config, str), []
    for first in range(0, max(200, 5 * prompts), prompts):
        groups = []
        for number in range(first, first + prompts):
            is_rare = number % 10 == 0
            fails = is_rare and not (works_every and number % (10 * works_every) == 0)
            reason = "reward_error" if fails else None
            groups.append(Finished(group_of(number, int(is_rare)), reason, "!"))
        assert not any(map(failures.group_ended, sorted(groups, key=lambda x: not x.reason)))
        reasons.append(failures.broken_source([]))
    if works_every:
        assert not any(reasons)
    else:
        assert not any(reasons[:4]) and "groups of own in a row" in reasons[-1]
        assert reasons[-1].endswith("error:\n!")


@pytest.mark.parametrize("sources", [[OWN], [OWN, PLAIN]])
def test_one_outage_in_a_large_step_breaks_no_source(given, sources):
    """A step's first groups fail at once, and the others are still running as steps end."""
    failures = RepeatedFailures(load_config(None, [*given(*sources), "batch.prompts=512"]), str)
    for number in range(200):
        assert not failures.group_ended(Finished(group_of(number, 0), "env_error", "!"))
    running = [group_of(number, 0) for number in range(200, 512)]
    assert not any(failures.broken_source(running) for _ in range(10))


def test_a_group_that_is_still_running_may_clear_its_source(given):
    failures = RepeatedFailures(load_config(None, given(OWN, PLAIN)), str)
    for number in range(10, 400, 10):
        assert not failures.group_ended(Finished(group_of(number, 0), "env_error", "!"))
        assert not failures.broken_source([group_of(15, 0)])
    assert "39 groups of own" in failures.broken_source([group_of(15, 1)])


@pytest.mark.slow
def test_an_episodes_figures_reach_the_loggers_and_the_report(monkeypatch, tmp_path):
    figures = {"tools/calls/add": 3.0, "env/solved": 1.0}
    group = group_of(0, 0, 1.0, figures=figures)
    group.trajectories[0].extend([5], [-1.0], 0)
    row = {"step": 1} | batch_metrics(1, [group])
    monkeypatch.setattr("sys.stdin", [json.dumps(["step", row])])
    ((_, _, logged),) = _points()
    assert figures.items() <= logged.items()
    run = RunProgress(RunFolder(tmp_path), load_config(None, []), [row], [])
    charts = by_name.all_of(settings_of([run]))
    lines = {title: [(x.name, *x.y) for x in chart.data] for title, _, chart in charts}
    assert lines == {"Tools": [("calls/add", 3)], "Environments": [("solved", 1)]}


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
