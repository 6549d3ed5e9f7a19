"""Episodes: their rules against a scripted sampler, and whole runs with tools."""

import json
import time
from contextlib import closing

import pytest
import torch

from asyncrl import load_config
from asyncrl.config.env import EnvSettings
from asyncrl.rollout.rollouter import Rollouter
from asyncrl.tasks.data.render import PROBE_TOOL
from asyncrl.tasks.envs.episode import Budget
from asyncrl.tasks.envs.episodes import Ended, Episodes
from asyncrl.trajectory import Image, Ints, Prompt
from asyncrl.wire import messages as m
from tests.conftest import assert_sound, finish
from tests.made_up.rollouts import new_queue, run_replica
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.tiny import WORDS, make_model
from tests.test_render import TURNS, renderer_with


def play(tmp_path, source, replies, new_tokens=1000, images=(), **settings):
    """Returns how the episode ended, and the text that it added before each turn."""
    (tmp_path / "env.py").write_text("import asyncio, sqlite3, sys, time\n" + source)
    name = f"{tmp_path / 'env.py'}:it"
    chosen = {"tools": [name]} if settings.pop("as_tool", False) else {"fn": name}
    renderer = renderer_with(TURNS, tools=[PROBE_TOOL] if "tools" in chosen else [])
    tokenizer, replies, added = renderer.tokenizer, iter(replies), []
    episodes = Episodes(EnvSettings(**chosen, **settings), renderer, start_s=120)
    prompt = Prompt("test", 0, Ints(tokenizer.encode("Go")), json.dumps({"row": {"n": 2}}), images)
    episodes.start(0, prompt, Budget(50, new_tokens, len(tokenizer)))
    deadline = time.monotonic() + 60
    with closing(episodes):
        while True:
            assert time.monotonic() < deadline, "The episode hangs."
            time.sleep(0.01)
            for event in episodes.events():
                if isinstance(event, Ended):
                    return event, added
                added.append(tokenizer.decode(event.order.added))
                event.answer.set_result((tokenizer.encode(next(replies) + "<|end|>"), "stop"))


GAME = """
class it:
    def reset(self, row):
        self.left, self.base = row['n'], sqlite3.connect(':memory:')
        return 'Count'
    def step(self, action):
        if action == 'hang': time.sleep(600)
        self.left -= self.base.execute('select 1').fetchone()[0]
        return f'Got {int(action)}', 0.25, self.left == 0
"""


def test_a_game(tmp_path):
    ended, added = play(tmp_path, GAME, "12")
    assert (ended.finish, ended.turns, ended.reward) == ("stop", 2, 0.5)
    assert added == ["<|user|>Count<|end|>\n<|assistant|>", "\n<|user|>Got 1<|end|>\n<|assistant|>"]


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_turns": 1}, "turns"), ({"new_tokens": 12}, "length")]
)
def test_limits_cover_the_whole_episode(tmp_path, limit, reason):
    ended, added = play(tmp_path, GAME, "12", **limit)
    assert (ended.finish, ended.turns, ended.reward, len(added)) == (reason, 1, 0.25, 1)


def test_an_episode_with_images_keeps_its_rows_prompt(tmp_path):
    ended, added = play(tmp_path, GAME, "12", images=(Image(1, 1),))
    assert "must start with the row's own prompt" in ended.error and not added
    (tmp_path / "own").mkdir()
    game = GAME.replace("return 'Count'", "return None")
    ended, added = play(tmp_path / "own", game, "12", images=(Image(1, 1),))
    assert (ended.turns, added[0]) == (2, "Go")


ROLLOUT = "async def it(row, generate):\n    turn = await generate(generate.prompt)\n    "


@pytest.mark.parametrize(
    ("source", "reply", "message"),
    [
        (GAME, "x", "invalid literal for int"),
        (GAME, "hang", "env.timeout_s=0.5"),
        (ROLLOUT + "await asyncio.sleep(600)", "x", "env.timeout_s=0.5"),
        (ROLLOUT + "await generate(generate.prompt + turn.tokens + [9999])", "x", "vocabulary"),
        (ROLLOUT + "while 1: await generate(generate.prompt + turn.tokens)", "x", "called again"),
        ("async def it(row, generate): await generate([9] * 51)", "x", "from 1 to 50"),
        ("async def it(row, generate): return 1", "x", "at least one turn"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_broken_episode_ends_in_an_error(tmp_path, source, reply, message):
    ended, _ = play(tmp_path, source, [reply], timeout_s=0.5, max_turns=1)
    assert (ended.finish, ended.reward) == ("error", None)
    assert message in ended.error


EXITS = """
async def leave(): raise {error}
def leave_at_once(): raise {error}
async def it(row, generate):
    await generate(generate.prompt)
    {how}
    await asyncio.sleep(600)
"""


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("await asyncio.gather(leave())", "SystemExit"),
        ("task = asyncio.create_task(leave())", "SystemExit"),
        ("task = asyncio.create_task(leave())", "KeyboardInterrupt"),
        ("asyncio.get_running_loop().call_later(0, leave_at_once)", "SystemExit"),
        ("asyncio.get_running_loop().call_soon(leave_at_once)", "BaseException"),
        ("await asyncio.to_thread(leave_at_once)", "KeyboardInterrupt"),
        ("asyncio.get_running_loop().stop(); await asyncio.sleep(0); await leave()", "SystemExit"),
    ],
)
def test_an_exit_in_a_subtask_or_callback_ends_its_episode(tmp_path, how, error):
    ended, _ = play(tmp_path, EXITS.format(how=how, error=f"{error}('bye')"), "x", timeout_s=600)
    assert ended.finish == "error" and f"{error}: bye" in ended.error


def test_an_exit_ends_no_other_episode(tmp_path):
    source = """import asyncio, sys
async def it(row, generate):
    if row['exits']: asyncio.get_running_loop().call_soon(sys.exit)
    await generate(generate.prompt)
    await asyncio.sleep(0.05)
    return 1"""
    (tmp_path / "env.py").write_text(source)
    settings, rewards = EnvSettings(fn=f"{tmp_path / 'env.py'}:it"), {}
    with closing(Episodes(settings, renderer_with(TURNS), start_s=120)) as episodes:
        for number in range(3):
            reference = json.dumps({"row": {"exits": number == 1}})
            episodes.start(number, Prompt("test", 0, Ints([1]), reference), Budget(50, 50, 50))
        deadline = time.monotonic() + 60
        while len(rewards) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
            for event in episodes.events():
                if isinstance(event, Ended):
                    rewards[event.episode] = event.reward
                else:
                    event.answer.set_result(([1], "stop"))
    assert rewards == {0: 1, 1: None, 2: 1}


@pytest.mark.parametrize("error", ["SystemExit", "KeyboardInterrupt", "StopIteration"])
def test_an_exit_in_a_step_ends_its_episode(tmp_path, error):
    source = GAME.replace("time.sleep(600)", f"raise {error}")
    assert error in play(tmp_path, source, ["hang"], timeout_s=20)[0].error


@pytest.mark.slow
def test_code_that_blocks_the_loop_is_named(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)env.timeout_s=0.1.*time.sleep\(600\)"):
        play(tmp_path, ROLLOUT + "time.sleep(600)", "x", timeout_s=0.1)


@pytest.mark.slow
def test_a_group_that_blocks_the_loop_is_set_aside_before_its_replica_ends(
    task, tmp_path, monkeypatch
):
    file = tmp_path / "blocking.py"
    file.write_text("import time\nasync def it(row, generate):\n    time.sleep(600)\n")
    sizes = ["batch.prompts=1", "staleness.max_lag=0"]
    config = load_config(None, [*task, *sizes, f"env.fn={file}:it", "env.timeout_s=0.1"])
    queue, work_once, raised = new_queue(config), Rollouter.work_once, []

    def work_until_blocked(rollouter):
        try:
            return None if raised else work_once(rollouter)
        except RuntimeError as error:
            raised.append(error)

    monkeypatch.setattr(Rollouter, "work_once", work_until_blocked)
    episodes = Episodes(config.env, renderer_with(TURNS), start_s=60)
    arrived = run_replica(config, queue, [], episodes)
    errors = [message.error for message in arrived if isinstance(message, m.Scored)]
    assert errors == [str(raised[0])] * config.batch.samples_per_prompt
    assert queue.scheduler.counts()["set_aside"] == 1


def test_the_death_of_the_loop_is_raised(tmp_path):
    source = ROLLOUT + "asyncio.get_running_loop()._selector.select = lambda _: 1 / 0\n"
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        play(tmp_path, source + "    await asyncio.sleep(600)", "x", timeout_s=600)


def test_lone_surrogates_reach_neither_the_tokenizer_nor_an_error(tmp_path):
    source = GAME.replace("Count", "\\ud800").replace("Got", "\\udfff")
    source = source.replace("time.sleep(600)", "raise ValueError('a\\ud800')")
    ended, added = play(tmp_path, source, ["1", "hang"])
    assert [text.count("?") for text in added] == [1, 1]
    assert "ValueError: a\\ud800" in ended.error


def call_of(name, argument):
    return '<tool_call>{"name":"%s","arguments":{"n":%s}}</tool_call>' % (name, argument)  # noqa: UP031


def test_a_tool_that_fails_or_never_ends_is_an_observation(tmp_path):
    calls = [call_of("it", 2) + call_of("it", 0), call_of("other", 1), call_of("it", 99), "Done"]
    source = "def it(n):\n    return [n**n**n, 1 // n]"
    ended, added = play(tmp_path, source, calls, as_tool=True, timeout_s=1, max_concurrent=1)
    assert (ended.finish, ended.turns) == ("stop", 4)
    assert "<tool_response>\n[16, 0]\n" in added[1]
    assert "Error: ZeroDivisionError" in added[1]
    assert "there is no tool other" in added[2]
    assert "env.timeout_s=1" in added[3]


@pytest.mark.parametrize("cannot", ["start", "load"])
def test_a_tools_worker_that_cannot_work_is_no_observation(tmp_path, monkeypatch, cannot):
    if cannot == "start":
        monkeypatch.setattr("asyncrl.tasks.tools.starter.Worker", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        play(tmp_path, "1 / 0", [call_of("it", 1), "Done"], as_tool=True)


@pytest.fixture
def with_tools(tmp_path):
    """Many of this model's words are whole tool calls, and several end a turn."""
    known = WORDS[:49] + [call_of("twice", n) for n in range(10)]
    make_model(tmp_path / "model", known=known, eos_token_id=[1, 5, 6, 7, 8])
    (tmp_path / "tools.py").write_text("def twice(n: int):\n    return f'w{2 * n} w1'\n")
    return [
        f"model.path={tmp_path / 'model'}",
        f"env.tools=['{tmp_path / 'tools.py'}:twice']",
        "env.max_turns=4",
        "rollout.max_new_tokens=150",
        "learner.megatron_args.adam_eps=1e-5",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["embedded", "sglang"])
def test_trained_ids_equal_sampled_ids_over_three_turns(
    start, with_tools, tmp_path, engine, request
):
    if engine == "sglang":
        request.getfixturevalue("sglang_python")
    settings = [f"rollout.engine={engine}", "staleness.max_lag=0", "rollout.temperature=1.3"]
    run = finish(start(*with_tools, *settings, "run.steps=4"))
    assert_sound(run.folder)
    samples = read_samples(run.folder)
    assert sum(sample["turns"] >= 3 for sample in samples) >= 4
    assert max(len(sample["tokens"]) for sample in samples) <= 150
    for row in read_jsonl(run.folder / "metrics.jsonl"):
        assert row["mismatch/abs_logprob_gap"] < 1e-4

    first_weights = reference.load(tmp_path / "model")
    for sample in [sample for sample in samples if sample["step"] == 1]:
        mask, tokens = torch.tensor(sample["loss_mask"]), sample["tokens"]
        expected = reference.logprobs_of(first_weights, sample["prompt_tokens"], tokens, 1.3)
        assert (expected - torch.tensor(sample["logprobs"]))[mask].abs().max() < 1e-4
        # An observation ends with <bot>, and there is one before each turn but the first.
        assert (torch.tensor(tokens)[~mask] == 4).sum() == sample["turns"] - 1
    replayed, _ = reference.replay(tmp_path / "model", samples, temperature=1.3, eps=1e-5)
    final = reference.load(run.folder / "model").named_parameters()
    assert reference.largest_difference(final, replayed.named_parameters()) < 2e-5


STOPPING = """
async def rollout(row, generate):
    ids = generate.render('w9 ' + row['prompt'])
    for _ in range(6):
        turn = await generate(ids, stop=['w1', 'w2', 'w3 w'])
        ids = ids + turn.tokens + generate.encode('w40 w41')
    return sum(ids) % 3
"""


@pytest.mark.slow
def test_episodes_stop_at_strings_span_versions_and_start_over(start, triggers, tmp_path):
    (tmp_path / "own.py").write_text(STOPPING)
    settings = [f"env.fn={tmp_path / 'own.py'}:rollout", "reward.fn=env", "staleness.max_lag=2"]
    settings += ["rollout.max_new_tokens=200", "rollout.chunk_tokens=2", "run.steps=20"]
    triggers.arm("sampling", "confess_and_die", tokens=10)
    run = finish(start(*settings, environment=triggers.environment))
    assert_sound(run.folder)
    assert sum(row["episodes/restarted"] for row in read_jsonl(run.folder / "metrics.jsonl")) > 0
    samples = read_samples(run.folder)
    assert any(len(set(sample["versions"])) > 1 for sample in samples)
    words = dict(enumerate(WORDS, start=5))
    for sample in samples:
        tokens, mask = sample["tokens"], sample["loss_mask"]
        assert (sample["turns"], sample["prompt_tokens"][1], mask.count(False)) == (6, 14, 10)
        assert sample["reward"] == (sum(sample["prompt_tokens"] + tokens) + 45 + 46) % 3
        for place, token in enumerate(tokens[:-1]):
            if mask[place] and words.get(token, "").startswith(("w1", "w2")):
                assert not mask[place + 1]
