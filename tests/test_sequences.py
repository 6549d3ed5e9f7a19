"""An episode's sequences travel from a rollouter to the queue, a checkpoint and the samples."""

import json
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from asyncrl import RunError, load_config
from asyncrl.config.env import EnvSettings
from asyncrl.learner.bound import check_bound
from asyncrl.queue.state import QueueState, decode_state, pack_state
from asyncrl.records.metrics.step import batch_metrics
from asyncrl.records.samples import read_groups, write_samples
from asyncrl.rollout import running_task
from asyncrl.rollout.rollouter import Rollouter
from asyncrl.tasks.data.render import PROBE_TOOL
from asyncrl.tasks.envs.episode import Budget
from asyncrl.tasks.envs.episodes import Episodes
from asyncrl.trajectory import Ints, Prompt, Trajectory
from asyncrl.wire import messages as m
from tests.made_up.rollouts import ScriptedEngine, new_queue, restarted, run_replica, stored_bytes
from tests.support.cluster import wait_until
from tests.support.emulated.replica import Rewards
from tests.test_episodes import call_of, play
from tests.test_queue import CONFIG, Overdue, chunk, serving, snapshot
from tests.test_render import TURNS, renderer_with

pytestmark = pytest.mark.slow
EPISODE = """
import asyncio
async def play(row, generate):
    first = await generate(generate.prompt)
    _, slow = await asyncio.gather(generate([40]), generate([41, 42]))
    await generate([41, 42, *slow.tokens, 50])
    return {"reward": 1, "depth": 2, "note": "text"}
"""
SCRIPTS = [[20, 21], [22], [23, 24, 25], [26]]
SEQUENCES = [(None, [20, 21]), ([40], [22]), ([41, 42], [23, 24, 25, 50, 26])]


@pytest.fixture
def config(task, tmp_path, monkeypatch):
    monkeypatch.setattr(running_task, "CHAT_PART_CHARACTERS", 50)
    (tmp_path / "episode.py").write_text(EPISODE)
    settings = [
        "batch={prompts: 1, samples_per_prompt: 1}",
        "run.steps=1",
        "rollout.chunk_tokens=2",
    ]
    settings += [f"env.fn={tmp_path / 'episode.py'}:play", "learner.replay_routing=on"]
    return load_config(None, [*task, *settings])


def contents(response):
    return [(x.prompt and list(x.prompt), list(x.tokens)) for x in response.sequences]


@pytest.mark.parametrize("lost_at", [m.Branch, m.EpisodeSummary, m.Scored])
def test_all_sequences_arrive_once_wherever_the_replica_is_lost(
    config, lost_at, monkeypatch, tmp_path
):
    scored, submit = [], Rewards.submit
    monkeypatch.setattr(Rewards, "submit", lambda *given: scored.append(given[1]) or submit(*given))
    queue = new_queue(config)
    for is_lost_at in (lambda message: isinstance(message, lost_at), lambda message: False):
        with closing(Episodes(config.env, renderer_with(TURNS), start_s=30)) as episodes:
            run_replica(config, queue, SCRIPTS, episodes, is_lost_at)
        queue = restarted(config, queue)
    (group,) = queue.hand_out()
    (response,) = group.trajectories
    assert contents(response) == SEQUENCES
    routes = [list(x.streams["routes"]) for x in response.sequences]
    assert routes == [[3, 7, 10, 20], [40], [41, 42, 23, 24, 25, 50]]
    # The reward reads the sequence that had the last turn, and gets the messages of all.
    assert (scored[-1].tokens, scored[-1].turns, scored[-1].env_reward) == (SEQUENCES[2][1], 4, 1)
    messages = json.loads(scored[-1].messages)
    assert [x["sequence"] for x in messages] == [0, 0, 1, 1, 2, 2, 2, 2]
    assert [x["role"] for x in messages[-4:]] == ["user", "assistant", "tool", "assistant"]

    metrics = batch_metrics(1, [group])
    assert (metrics["tokens/response"], metrics["tokens/observed"]) == (7, 1)
    assert (metrics["sequences/mean"], metrics["env/depth"], "env/note" in metrics) == (3, 2, False)
    response.advantage = 0.5
    write_samples(tmp_path / "step.parquet", 1, [group])
    table = pq.read_table(tmp_path / "step.parquet")
    assert table["sequence"].to_pylist() == [0, 1, 2]
    assert table["advantage"].to_pylist() == [0.5] * 3
    (read,) = read_groups(tmp_path / "step.parquet")[0].trajectories
    assert contents(read)[1:] == SEQUENCES[1:] and read.trained == 7


def further_chunk(*fields, **options):
    own = chunk(*fields, **options)
    own.sequence = 1
    return own


def branched(version=0, config=CONFIG):
    groups, (task, *others) = serving(QueueState(), version, config)
    groups.add_part(m.Branch(task.lease, Ints([9])))
    return groups, task.lease, others


def test_each_sequence_keeps_its_own_order_of_versions():
    groups, lease, _ = branched()
    groups.add_chunk(chunk(lease, 0, [5], version=1))
    groups.add_chunk(further_chunk(lease, 0, [6], version=0))
    groups.add_chunk(further_chunk(lease, 1, [7], version=1))
    assert not groups.void_leases
    groups.add_chunk(further_chunk(lease, 2, [8], version=0))
    assert [void.id for void in groups.void_leases] == [lease]
    assert contents(groups.by_id[0].trajectories[0]) == [(None, [5]), ([9], [6, 7])]


def test_a_further_sequence_cannot_be_older_than_its_group():
    groups, lease, _ = branched()
    groups.add_chunk(further_chunk(lease, 0, [6], version=-1))
    assert [void.id for void in groups.void_leases] == [lease]


def test_the_learner_checks_the_bound_on_every_sequence():
    groups, lease, _ = branched()
    groups.add_chunk(chunk(lease, 0, [5], version=1))
    groups.add_chunk(further_chunk(lease, 0, [6], version=0))
    check_bound([groups.by_id[0]], version=1)
    with pytest.raises(RunError, match="lag 2"):
        check_bound([groups.by_id[0]], version=2)


def test_a_straggler_loses_the_old_tokens_of_each_sequence():
    run = Overdue("split")
    run.step()
    run.finish_the_slow_one()
    slow = run.groups.by_id[0].trajectories[2]
    slow.further.append(second := Trajectory(prompt=Ints([9])))
    second.extend([5], [-1.0], slow.versions[0])
    second.extend([6, 7], [-1.0, -1.0], slow.versions[-1])
    run.step()
    masks = [list(x.loss_mask) for x in run.trained[0].trajectories[0].one_for_each_sequence()]
    assert masks == [[False, False, True], [False, True, True]]


def test_a_checkpoint_has_the_sequences_as_they_were_when_it_began():
    groups, lease, _ = branched()
    groups.add_chunk(further_chunk(lease, 0, [6]))
    packed = pack_state(snapshot(groups))
    groups.add_chunk(further_chunk(lease, 1, [7]))
    groups.add_part(m.Branch(lease, None))
    saved = decode_state(stored_bytes(packed)).groups[0].trajectories[0]
    assert contents(saved) == [(None, []), ([9], [6])]


def test_generate_replies_to_the_turn_that_it_is_given(tmp_path):
    source = """
async def it(row, generate):
    prompts = [generate.render(text) for text in "AB"]
    turns = await asyncio.gather(*map(generate, prompts))
    await generate(prompts[0] + turns[0].tokens + generate.reply("C", after=turns[0]))
"""
    ended, added = play(tmp_path, source, "xyz")
    assert added[2] == "\n<|user|>C<|end|>\n<|assistant|>"
    said = [(x["sequence"], x["content"]) for x in json.loads(ended.chat)]
    assert said == [(1, "B"), (1, "y"), (0, "A"), (0, "x"), (0, "C"), (0, "z")]


def test_the_numbers_in_a_games_infos_are_figures(tmp_path):
    source = """
class it:
    def reset(self, row): return None
    def step(self, action):
        info = {"solved": action == "b", "score": 9, "board": {(0, 1): 2}, (0, 2): 3}
        info["earlier"] = info  # A game may keep anything in its infos and its messages.
        return [{"role": "user", "content": "", (0, 1): 2}], 1, action == "b", False, info
"""
    ended, _ = play(tmp_path, source, "ab")
    assert (ended.reward, ended.figures) == (2, {"env/solved": 1, "env/score": 9})


def test_any_number_of_sequences_may_use_up_their_tokens(tmp_path):
    source = """
async def it(row, generate):
    for number in range(20):
        ids = generate.render(str(number))
        while (turn := await generate(ids)).tokens:
            ids = ids + turn.tokens + generate.reply("This is too long.")
"""
    ended, _ = play(tmp_path, source, "x" * 20, new_tokens=10, max_turns=100)
    assert (ended.error, ended.turns) == (None, 20)


def test_a_task_that_outlives_its_episode_is_cancelled_in_generate(tmp_path):
    """Otherwise it would wait for ever, and never close what it has opened."""
    source = f"""
import asyncio, pathlib
kept = []
async def helper(generate, name):
    try:
        await generate([41])
    finally:
        await asyncio.sleep(0)
        pathlib.Path({str(tmp_path)!r}, name).touch()
async def it(row, generate):
    await generate([40])
    kept.append(asyncio.create_task(helper(generate, "sampling")))
    await asyncio.sleep(0)
    kept.append(asyncio.create_task(helper(generate, "late")))
"""
    (tmp_path / "env.py").write_text(source)
    settings, events = EnvSettings(fn=f"{tmp_path / 'env.py'}:it"), []
    with closing(Episodes(settings, renderer_with(TURNS), start_s=30)) as episodes:
        episodes.start(0, Prompt("test", 0, Ints(), '{"row": {}}'), Budget(9, 9, 99))
        wait_until(lambda: events.extend(episodes.events()) or events, timeout_s=30)
        events[0].answer.set_result(([20], "stop"))
        wait_until((tmp_path / "sampling").exists, timeout_s=10)
        wait_until((tmp_path / "late").exists, timeout_s=10)


def test_each_sequence_of_an_evaluation_has_its_own_random_numbers(config, monkeypatch):
    """With one seed, all choices and retries of a request would be the same."""
    seeds, submit, sampling = [], ScriptedEngine.submit, m.Sampling
    monkeypatch.setattr(ScriptedEngine, "submit", lambda *x: seeds.append(x[1].seed) or submit(*x))
    monkeypatch.setattr(m, "Sampling", lambda *given: sampling(*given, seed=2**63 - 1))
    with closing(Episodes(config.env, renderer_with(TURNS), start_s=30)) as episodes:
        run_replica(config, new_queue(config), SCRIPTS, episodes)
    assert seeds[0] == 2**63 - 1 == max(seeds) and len(set(seeds[:3])) == 3


def test_a_slow_turn_of_many_calls_is_no_stall(task, tmp_path, monkeypatch):
    """Each call of an instance has its own deadline, so each result must renew the patience."""
    source = f"""
import pathlib, time
note = pathlib.Path({str(tmp_path)!r}, "note")
class it:
    def wait(self, n: int):
        if n == 1:
            self.answered_at = time.monotonic()
            return
        note.with_name("draft").write_text(str(self.answered_at))
        note.with_name("draft").rename(note)
        while note.exists():
            time.sleep(0.01)
"""
    (tmp_path / "tool.py").write_text(source)
    sizes = ["batch={prompts: 1, samples_per_prompt: 1}", "run.steps=1"]
    settings = [f"env.tools=[{tmp_path / 'tool.py'}:it]", "rollout.max_new_tokens=500"]
    config = load_config(None, [*task, *sizes, *settings])
    renderer = renderer_with(TURNS, tools=[PROBE_TOOL])
    note, work_once, patience = tmp_path / "note", Rollouter.work_once, []

    def work_and_look(rollouter):
        is_in_second_call = note.exists()
        work_once(rollouter)
        if is_in_second_call:
            patience.append(rollouter.patient_until - float(note.read_text()))
            note.unlink()

    monkeypatch.setattr(Rollouter, "work_once", work_and_look)
    calls = renderer.encode(call_of("wait", 1) + call_of("wait", 2))
    with closing(Episodes(config.env, renderer, start_s=30)) as episodes:
        run_replica(config, new_queue(config), [calls, [20]], episodes)
    assert patience[0] >= config.env.timeout_s
