"""Rewards for turns and tokens get from the user's code to the right tokens in the queue."""

import json
import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from asyncrl import ConfigError, load_config
from asyncrl.algo.streams.token_rewards import on_loss_tokens
from asyncrl.rollout import running_task
from asyncrl.rollout.placed_rewards import RewardPlacer, place_rewards
from asyncrl.rollout.rollouter import SourceRunners
from asyncrl.tasks.data.render import PROBE_TOOL
from asyncrl.tasks.envs.episodes import Episodes
from asyncrl.tasks.rewards.load import _load_group_terms, check_reward, load_reward
from asyncrl.tasks.rewards.response import Score
from asyncrl.tasks.rewards.results import as_score, as_scores
from asyncrl.tasks.rewards.scorers import GroupScorer
from asyncrl.tasks.workers.calls import CallResult
from asyncrl.trajectory import Ints, Prompt, Trajectory
from asyncrl.wire import messages as m
from tests.made_up.rollouts import new_queue, restarted, run_replica
from tests.support.tiny import make_model
from tests.test_episodes import ROLLOUT, call_of, play
from tests.test_oracles import ask
from tests.test_render import TURNS, renderer_with
from tests.test_rewards import RESPONSE, reward_in, settings_of

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("result", "score"),
    [
        ({"token_rewards": [1, 2], "acc": 1}, Score(3, {"acc": 1}, [1, 2])),
        ({"score": 5, "turn_rewards": (1, 2)}, Score(5, {}, None, [1, 2])),
        ({"token_rewards": np.array([1.0]), "turn_rewards": [2]}, Score(3, {}, [1], [2])),
        ([{"token_rewards": [np.float32(1), 2]}], Score(3, {}, [1, 2])),
        ({"rewards": [4], "token_rewards": [[1, 2]]}, Score(4, {}, [1, 2])),
        (({"turn_rewards": [1]}, 2), Score(2, {}, None, [1])),
        ({"score": 1, "turn_rewards": 0.5, "token_rewards": None}, Score(1, {"turn_rewards": 0.5})),
        ([3], Score(3)),
    ],
)
def test_what_a_result_means(result, score):
    assert as_score(result, "f") == score


def test_a_batch_has_a_list_for_each_response():
    scores = [Score(3, {}, [1, 2]), Score(4, {}, [4])]
    assert as_scores({"token_rewards": [[1, 2], [4]]}, 2, "f", False) == scores
    assert as_scores([{"token_rewards": [1, 2]}, {"token_rewards": [4]}], 2, "f", False) == scores
    assert as_scores([1, 2], 2, "f", False) == [Score(1), Score(2)]


@pytest.mark.parametrize("count", [1, 2])
def test_a_number_for_each_response_is_a_sub_score_under_any_key(count):
    rewards, details = [1] * count, {"token_rewards": np.full(count, 0.5)}
    for result in ({"score": rewards, **details}, (rewards, details)):
        assert as_scores(result, count, "f", False) == [Score(1, {"token_rewards": 0.5})] * count
    assert as_scores({"score": 1, "turn_rewards": [1]}, 1, "f", False) == [Score(1, {}, None, [1])]


@slow
def test_an_info_may_have_a_number_called_turn_rewards(tmp_path):
    source = (
        "class it:\n    def reset(self, row): pass\n"
        "    def step(self, action): return '', 2, True, {'turn_rewards': 7, 'reward': 9}"
    )
    ended, _ = play(tmp_path, source, "a")
    assert (ended.reward, ended.turn_rewards, ended.figures) == (2, [2], {"env/turn_rewards": 7})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("{'token_rewards': [1]}", "returned 1 token_rewards, but the response needs 2"),
        ("{'score': 1, 'turn_rewards': []}", "returned 0 turn_rewards, but the response needs 1"),
        ("{'score': 1, 'token_rewards': [0, float('nan')]}", "with nan, which is not finite"),
        ("{'token_rewards': [1e39, -1e39]}", "not finite in float32"),
        ("{'turn_rewards': ['1']}", "with '1', which is not a number"),
        ("[1, 2]", "not a number or a dict"),
    ],
)
def test_a_list_that_does_not_fit_is_an_error(tmp_path, result, message):
    name = reward_in(tmp_path, f"def score(response): return {result}")
    with pytest.raises((TypeError, ValueError), match=message):
        load_reward(settings_of(f"reward.fn={name}"))(RESPONSE)


def test_weights_scale_the_placed_rewards_and_only_the_env_term_brings_the_environments(tmp_path):
    own = reward_in(
        tmp_path, "def score(response): return {'token_rewards': [1, 2], 'turn_rewards': [0, 4]}"
    )
    response = replace(RESPONSE, ended_turns=2, env_reward=1.0, env_turn_rewards=[3.0, -2.0])

    def scored(terms):
        return replace(load_reward(settings_of(f"reward.fn={terms}"))(response), parts={})

    terms = f"[{{fn: '{own}', weight: 0.5}}, {{fn: env, weight: 2}}, exact]"
    assert scored(terms) == Score(6.5, {}, [0.5, 1], [6, -2])
    assert scored("exact") == Score(1)
    response = replace(response, env_turn_rewards=[1.0, float("inf")])
    with pytest.raises(ValueError, match="env returned turn_rewards with inf"):
        scored("env")


class ByToken(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turns = [len(x["content"]) for x in asked.get("episode", []) if x["role"] == "assistant"]
        self.send_response(200)
        self.end_headers()
        reply = {"token_rewards": asked.get("tokens", []), "turn_rewards": turns}
        self.wfile.write(json.dumps(reply).encode())


@slow
def test_a_service_may_ask_for_the_tokens_and_reward_each():
    with HTTPServer(("127.0.0.1", 0), ByToken) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        service = [f"reward.fn=http://127.0.0.1:{server.server_port}", "reward.retries=0"]
        told = ask(settings_of(*service, "reward.args.also_send=[tokens, episode]"))
        untold = ask(settings_of(*service))
        server.shutdown()
    assert told.value == Score(9, {}, [7, 1], [1])
    assert "returned 0 token_rewards, but the response needs 2" in untold.error
    with pytest.raises(ConfigError, match="also_send is a list of tokens, episode or both"):
        check_reward(settings_of(*service, "reward.args.also_send=[text]"))


@slow
@pytest.mark.parametrize(
    ("result", "reward", "turn_rewards", "error"),
    [
        ("{'turn_rewards': [2]}", 2, [2], ""),
        ("{'reward': 5, 'turn_rewards': [2]}", 5, [2], ""),
        ("{'turn_rewards': [2, -3]}", -1, [2], ""),  # The second is the empty turn's.
        ("{'turn_rewards': [1, 2, 3]}", None, [], "3 turn_rewards, but the episode needs 1"),
        ("{'token_rewards': [1]}", None, [], "only reward.fn token_rewards"),
    ],
)
def test_what_a_loop_may_return(tmp_path, result, reward, turn_rewards, error):
    source = f"{ROLLOUT}await generate(generate.prompt)\n    return {result}"
    ended, _ = play(tmp_path, source, "a", max_turns=1)
    assert (ended.reward, ended.turn_rewards, ended.figures) == (reward, turn_rewards, {})
    assert error in (ended.error or "")


def test_the_reward_of_an_observed_token_goes_to_the_turn_before_it():
    response = Trajectory(reward=15)
    for tokens, is_observed in [([5, 6], False), ([7, 8], True), ([9], False)]:
        response.extend(tokens, [0.0] * len(tokens), 0, is_observed)
    (placed,) = place_rewards(response, Score(15, {}, [1, 2, 3, 4, 5]))
    response.streams["token_rewards"] = placed.astype(np.float32).tobytes()
    assert on_loss_tokens(response).tolist() == [1, 9, 5]


def test_an_evaluation_gets_no_placed_rewards():
    config = load_config(None, ["algo.advantage=gae", "data.eval=held_out.jsonl"])
    placer = RewardPlacer(config, outbox=None)
    prompts = [Prompt("", 0, Ints(), "{}", source_number=number) for number in (0, 1)]
    assert list(map(placer.is_wanted_for, prompts)) == [True, False]


def in_this_process(function):
    """Return a scorer that needs no worker."""

    def submit(argument, group=None):
        (future := Future()).set_result(CallResult(function(argument)))
        return future

    return SimpleNamespace(submit=submit)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    vocabulary = len(renderer_with(TURNS).tokenizer)
    return make_model(tmp_path_factory.mktemp("model"), vocab_size=vocabulary)


@pytest.fixture
def replica(model, tmp_path, monkeypatch):
    """This function serves a queue with the given code, and restarts it from a checkpoint."""
    monkeypatch.setattr(running_task, "STREAM_PART_BYTES", 6)  # not a whole number of tokens
    common = [f"model.path={model}", "run.steps=1", "algo.advantage=gae"]
    common += ["batch={prompts: 1, samples_per_prompt: 1}", "rollout.max_new_tokens=500"]
    files = (tmp_path / f"code{number}.py" for number in range(9))

    def serve(source, settings, scripts, queue=None, is_lost_at=lambda message: False):
        (file := next(files)).write_text(source)
        config = load_config(None, [*common, *(x.replace("FILE", str(file)) for x in settings)])
        queue, reward = queue or new_queue(config), config.tasks()[0].reward
        scorers, episodes = SourceRunners(in_this_process(load_reward(reward))), None
        if reward.scores_groups:
            together = in_this_process(_load_group_terms(reward))
            scorers = replace(scorers, group_rewards=GroupScorer(together, scorers.rewards))
        with ExitStack() as stack:
            if config.env.has_episodes:
                renderer = renderer_with(TURNS, tools=[PROBE_TOOL] if config.env.tools else [])
                episodes = Episodes(config.env, renderer, start_s=120)
                stack.enter_context(closing(episodes))
            run_replica(config, queue, scripts, episodes, is_lost_at, scorers)
        return restarted(config, queue)

    return serve


def placed_in(queue):
    """Return each response's reward, and the rewarded tokens of each of its sequences."""

    def rewarded(sequence):
        if "token_rewards" not in sequence.streams:
            return None
        values = np.frombuffer(sequence.streams["token_rewards"], np.float32).tolist()
        return {token: value for token, value in zip(sequence.tokens, values, strict=True) if value}

    (group,) = queue.hand_out()
    return [(x.reward, *map(rewarded, x.sequences)) for x in group.trajectories]


def at(kind, **fields):
    return lambda x: isinstance(x, kind) and all(getattr(x, k) == v for k, v in fields.items())


GAME = """
class Game:
    def reset(self, row): self.rewards = [2.0, -0.5]
    def step(self, action): return "Go on", self.rewards.pop(), not self.rewards
def look(n: int) -> str: return "Nothing"
"""


@slow
@pytest.mark.parametrize(
    ("is_lost_at", "expected"),
    [
        (at(m.EpisodeSummary), {30: -0.5, 32: 2}),
        (at(m.Chunk, finish="stop"), {30: -0.5, 32: 2}),
        (at(m.StreamPart, offset=6), {21: -0.5, 22: 2}),
        (at(m.Scored), {21: -0.5, 22: 2}),
    ],
    ids=["before its summary", "before its last chunk", "within the stream", "before its score"],
)
def test_a_steps_reward_is_on_its_turn_wherever_the_replica_is_lost(replica, is_lost_at, expected):
    queue = replica(GAME, ["env.fn=FILE:Game"], [[20, 21], [22]], is_lost_at=is_lost_at)
    queue = replica(GAME, ["env.fn=FILE:Game"], [[30], [31, 32]], queue)
    assert placed_in(queue) == [(1.5, expected)]


@slow
def test_a_turn_that_calls_tools_earns_nothing(replica):
    call = renderer_with(TURNS).encode(call_of("look", 1))
    settings = ["env={fn: 'FILE:Game', tools: ['FILE:look']}"]
    assert placed_in(replica(GAME, settings, [[20], call, [21]])) == [(1.5, {20: -0.5, 21: 2})]


@slow
def test_another_advantage_gets_only_the_total(replica):
    queue = replica(GAME, ["env.fn=FILE:Game", "algo.advantage=rloo"], [[20], [21]])
    assert queue.by_id[0].trajectories[0].env_turn_rewards == []
    assert placed_in(queue) == [(1.5, None)]


SEVERAL = """
import asyncio
async def play(row, generate):
    await generate(generate.prompt)
    slow, _ = await asyncio.gather(generate([41, 42]), generate([40]))
    await generate([41, 42, *slow.tokens, 50])
    return {"reward": 20, "turn_rewards": [1, 2, 3, 4]}
def score(completion_ids, **_):
    return [{"token_rewards": [8] + [0] * (len(ids) - 1)} for ids in completion_ids]
"""


@slow
def test_turns_count_in_the_order_of_asking_and_tokens_in_the_last_sequence(replica):
    settings = ["env.fn=FILE:play", "reward.fn=[env, 'FILE:score']"]
    queue = replica(SEVERAL, settings, [[20, 21], [22, 23, 24], [25], [26]])
    assert placed_in(queue) == [(28, {21: 1}, {22: 8, 24: 2, 26: 4}, {25: 3})]


AGENT = """
import aiohttp
async def agent(row, base_url, api_key):
    messages, url = [], base_url + "/chat/completions"
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:
        for text in ("A", "B"):
            messages.append({"role": "user", "content": text})
            async with session.post(url, json={"model": "any", "messages": messages}) as reply:
                messages.append((await reply.json())["choices"][0]["message"])
    return {"turn_rewards": [1, 2]}
"""


@slow
def test_an_agent_rewards_each_reply(replica):
    queue = replica(AGENT, ["env.agent=FILE:agent"], [[20, 21], [22]])
    assert placed_in(queue) == [(3, {21: 1, 22: 2})]


BY_ID = "def score(completion_ids, **_): return [{'token_rewards': x} for x in completion_ids]"
BY_TURN = "def score(completions, **_): return [{'turn_rewards': [7]} for _ in completions]"
PLAIN = "def score(completions, **_): return [1.0] * len(completions)"


@slow
@pytest.mark.parametrize("batch", ["response", "group"])
@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (BY_ID, [(41, {20: 20, 21: 21}), (69, {22: 22, 23: 23, 24: 24})]),
        (BY_TURN, [(7, {21: 7}), (7, {24: 7})]),
        (PLAIN, [(1, None), (1, None)]),
    ],
    ids=["the same", "another", "none"],
)
def test_a_second_scoring_replaces_what_the_first_placed(replica, batch, second, expected):
    scripts = [[20, 21], [22, 23, 24]] if batch == "group" else [[20, 21]]
    settings = [f"reward.fn=[{{fn: 'FILE:score', batch: {batch}}}]"]
    settings += [f"batch.samples_per_prompt={len(scripts)}"]
    last_message = at(m.GroupScored if batch == "group" else m.Scored)
    queue = replica(BY_ID, settings, scripts, is_lost_at=last_message)
    assert all(x.streams["token_rewards"] for x in queue.by_id[0].trajectories)
    assert placed_in(replica(second, settings, [], queue)) == expected[: len(scripts)]
