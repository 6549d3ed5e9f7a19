"""The real `openai` client talks to the endpoint, behind which a script plays the model."""

import json
import textwrap
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncrl.config.env import EnvSettings
from asyncrl.errors import ConfigError
from asyncrl.tasks.envs.drivers import load_driver
from asyncrl.tasks.envs.episode import Budget
from asyncrl.tasks.envs.episodes import Ended, Episodes
from asyncrl.trajectory import Ints, Prompt
from tests.test_episodes import call_of
from tests.test_render import TURNS, renderer_with

pytestmark = pytest.mark.slow
OPENING = """
import asyncio, httpx, json, openai, pytest, sys, time
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "twice", "parameters": {"type": "object"}}}]
def user(text): return {"role": "user", "content": text}
"""
ASYNC = """
async def it(row, url, key):
    client = openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0)
    async def ask(messages=HI, **options):
        return await client.chat.completions.create(model="gpt-9", messages=messages, **options)
"""
HI = "<|user|>Hi<|end|>\n<|assistant|>"


@pytest.fixture(autouse=True)
def own_proxy_settings(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")


@pytest.fixture
def play(tmp_path):
    def play(body, replies, opening=ASYNC, **options):
        (tmp_path / "agent.py").write_text(OPENING + opening + textwrap.indent(body, "    "))
        return play_agent(f"{tmp_path / 'agent.py'}:it", replies, **options)

    return play


def play_agent(name, replies, row=None, new_tokens=2000, episodes=1, fails=False, **settings):
    """Return how the episodes ended, each turn's sequence and added text, and the notes.

    A reply that is None never comes.
    """
    renderer, replies = renderer_with(TURNS), iter(replies)
    result, tokenizer = SimpleNamespace(ends=[], turns=[], orders=[], notes=[]), renderer.tokenizer
    prompt = Prompt("test", 0, Ints(), json.dumps({"row": row or {}}))
    deadline, env = time.monotonic() + 60, EnvSettings(agent=name, **settings)
    with closing(Episodes(env, renderer, 60, result.notes.append)) as running:
        for number in range(episodes):
            running.start(number, prompt, Budget(1000, new_tokens, len(tokenizer)))
        while len(result.ends) < episodes:
            assert time.monotonic() < deadline, "The episode hangs."
            time.sleep(0.002)
            for event in running.events():
                if isinstance(event, Ended):
                    assert (event.error is not None) == fails, event.error
                    result.ends.append(event)
                    continue
                result.orders.append(order := event.order)
                result.turns.append((order.sequence, tokenizer.decode(order.added)))
                if (reply := next(replies)) is not None:
                    tokens = tokenizer.encode(reply + "<|end|>")
                    finish = "stop" if len(tokens) <= order.max_tokens else "length"
                    event.answer.set_result((tokens[: order.max_tokens], finish))
    result.ended = result.ends[0]
    return result


def test_a_call_that_extends_a_chat_goes_on_from_its_ids(play):
    """The template drops earlier thoughts, and the client drops the space around a reply."""
    body = """
first = await ask(max_tokens=50)
assert (first.model, first.choices[0].finish_reason) == ("gpt-9", "stop")
assert first.choices[0].message.content.strip() == "One"
assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (6, 22)
parts = [{"type": "text", "text": "Mo"}, {"type": "text", "text": "re<|end|>"}]
second = await ask([*HI, {"role": "assistant", "content": "One"}, user(parts)])
assert second.usage.prompt_tokens == 6 + 22 + 9
return 0.5
"""
    played = play(body, ["<think>a</think> One ", "Two"])
    assert played.turns == [(0, HI), (0, "\n<|user|>More<|end|>\n<|assistant|>")]
    assert [order.max_tokens for order in played.orders] == [50, 2000 - 22 - 9]
    assert (played.ended.reward, played.ended.turns, played.notes) == (0.5, 2, [])


def test_a_rewritten_chat_a_retry_and_other_tools_start_sequences(play):
    body = """
said = (await ask()).choices[0].message
await ask([*HI, said, user("A")])
await ask([*HI, said, user("B")])
await ask([user("Summary")])
await ask([*HI, said, user("A")], tools=TOOLS)
"""
    played = play(body, ["<think>a</think>1", "2", "3", "4", "5"])
    assert [number for number, _ in played.turns] == [0, 0, 1, 2, 3]
    assert played.turns[2][1] == HI + "<think>a</think>1<|end|>\n<|user|>B<|end|>\n<|assistant|>"
    messages = json.loads(played.ended.chat)
    assert (played.ended.last_sequence, messages[-1]["content"]) == (3, "5")
    assert [x["content"] for x in messages if x["sequence"] == 2] == ["Summary", "4"]


def test_choices_that_read_alike_each_keep_their_own_sequence(play):
    body = """
for choice in (await ask(n=2)).choices:
    await ask([*HI, {"role": "assistant", "content": choice.message.content}, user("A")])
"""
    played = play(body, ["<think>a</think>1", "<think>b</think>1", "2", "3"])
    assert [number for number, _ in played.turns] == [0, 1, 0, 1]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_tool_calls_come_back_whole_or_streamed(play, is_streamed):
    body = f"""
if {is_streamed}:
    options = dict(model="x", messages=HI, tools=TOOLS, stream_options=dict(include_usage=True))
    async with client.chat.completions.stream(**options) as stream:
        completion = await stream.get_final_completion()
else:
    completion = await ask(tools=TOOLS)
(choice,) = completion.choices
calls = choice.message.tool_calls
assert (choice.finish_reason, choice.message.content.strip()) == ("tool_calls", "So")
assert [json.loads(call.function.arguments) for call in calls] == [dict(n=1), dict(n=2)]
assert completion.usage.completion_tokens > 100
results = [dict(role="tool", tool_call_id=x.id, content=f"got {{n}}") for n, x in enumerate(calls)]
last = await ask([*HI, choice.message, *results], tools=TOOLS, tool_choice="none")
assert last.choices[0].message.tool_calls is None
"""
    played = play(body, ["So " + call_of("twice", 1) + call_of("twice", 2), call_of("twice", 3)])
    assert (
        played.turns[1][0] == 0 and "got 0" in played.turns[1][1] and "So" not in played.turns[1][1]
    )


def test_a_stop_string_is_sampled_and_not_shown(play):
    body = """
said = (await ask(stop="END")).choices[0].message
assert said.content == "a"
await ask([*HI, said, user("A")], max_completion_tokens=3)
"""
    played = play(body, ["aEND", "b"])
    assert [(x.sequence, x.stop) for x in played.orders] == [(0, ["END"]), (0, [])]
    assert played.orders[1].max_tokens == 3


def test_settings_that_bias_training_are_overruled_and_named_once(play):
    body = """
await ask(temperature=0, top_p=1, user="me", seed=None)
await ask(temperature=0, top_p=0.9, tool_choice="required", extra_body={"top_k": 5})
"""
    notes = play(body, "abcd", episodes=2).notes
    names = sorted(note.split()[3].rstrip(",") for note in notes)
    assert names == ["temperature", "tool_choice", "top_k", "top_p"]


def test_bad_requests_get_errors_in_openais_form(play):
    body = """
image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
for options, code, words in [
    (dict(messages=[]), "invalid_value", "messages"),
    (dict(max_tokens=0), "invalid_value", "max_tokens"),
    (dict(tools=[{"type": "web_search"}]), "invalid_value", "function with a name"),
    (dict(logprobs=True), "unsupported_parameter", "logprobs"),
    (dict(messages=[user(image)]), "unsupported_value", "image_url"),
    (dict(messages=[user("x" * 1000)]), "context_length_exceeded", "1004 tokens"),
]:
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        await ask(**options)
    assert (raised.value.code, raised.value.type) == (code, "invalid_request_error")
with pytest.raises(openai.NotFoundError, match="only POST /chat/completions"):
    await client.responses.create(model="x", input="Hi")
with pytest.raises(openai.BadRequestError, match="not valid"):
    await client.post("/chat/completions", cast_to=object, content=b"{")
assert len((await client.models.list()).data) == 1
await ask()
"""
    assert play(body, "a").ended.finish == "stop"


def test_only_an_episodes_own_key_opens_it(play):
    body = """
seats = sys.modules[__name__].__dict__.setdefault("seats", [])
seats.append((url, key))
await ask()
async with httpx.AsyncClient(verify=False) as plain:
    async def status(url, **headers):
        asked = dict(json={"messages": HI}, headers=headers)
        return (await plain.post(url + "/chat/completions", **asked)).status_code
    assert url.startswith("http://127.0.0.1:") and len(seats) == 2
    (other_url, other_key), = set(seats) - {(url, key)}
    assert await status(url) == 401
    assert await status(url, authorization=f"Bearer {other_key}") == 401
    assert await status(other_url, authorization=f"Bearer {key}") == 401
    if seats[0] != (url, key):  # The first episode's key stops working when that episode ends.
        while await status(other_url + "/x", authorization=f"Bearer {other_key}") != 401:
            await asyncio.sleep(0.01)
"""
    assert len(play(body, "ab", episodes=2).turns) == 2


@pytest.mark.parametrize(
    ("limit", "finish"), [({"max_turns": 2}, "turns"), ({"new_tokens": 12}, "length")]
)
def test_at_a_limit_an_agent_gets_empty_replies_and_then_errors(play, limit, finish):
    body = """
chat = list(HI)
while True:
    (choice,) = (await ask(chat)).choices
    chat += [choice.message, user("A")]
    if not choice.message.content and row["stops"]:
        assert choice.finish_reason == "length"
        return 1
"""
    for stops in (True, False):
        played = play(body, "ab", row={"stops": stops}, **limit)
        assert (played.ended.finish, played.ended.turns, played.ended.reward) == (finish, 2, stops)
        assert ["reward of 0" in note for note in played.notes] == ([] if stops else [True])


def test_an_agent_that_raises_some_turns_after_a_limit_is_still_trained_on(play):
    body = """
results = await asyncio.gather(ask([user("x" * 1000)]), return_exceptions=True)
await ask()
raise results[0]
"""
    assert play(body, "a").ended.reward == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("await ask()\n1 / 0", "ZeroDivisionError"),
        ("await ask()\nawait asyncio.sleep(600)", "env.timeout_s=1"),
        ("await ask()\nreturn 'text'", "could not convert"),
        ("return 1", "at least one turn"),
    ],
)
def test_a_broken_agent_ends_its_episode_in_an_error(play, body, message):
    assert message in play(body, "a", fails=True, timeout_s=1).ended.error


def test_an_agent_may_give_up_on_a_request(play):
    body = """
with pytest.raises(openai.APITimeoutError):
    await ask(timeout=0.2)
await ask()
return 1
"""
    ended = play(body, [None, "a"]).ended
    assert (ended.reward, ended.turns, ended.last_sequence) == (1, 2, 1)


def test_a_sync_agent_reaches_the_endpoint_past_a_proxy(play, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:0")
    body = """
client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
completion = client.chat.completions.create(model="x", messages=HI)
return scale * len(completion.choices[0].message.content)
"""
    played = play(body, ["abc"], opening="def it(row, url, key, scale):", args={"scale": 2})
    assert played.ended.reward == 6


def test_an_agent_may_be_another_program(play):
    body = """
code = '''
import json, sys, urllib.request as r
body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
_, url, key = sys.argv
asked = r.Request(url + "/chat/completions", body, {"Authorization": "Bearer " + key})
sys.exit(int(json.load(r.urlopen(asked))["choices"][0]["message"]["content"]))
'''
code = code.replace("\\n    ", "\\n")
return await (await asyncio.create_subprocess_exec(sys.executable, "-c", code, url, key)).wait()
"""
    assert play(body, "7").ended.reward == 7


def test_an_async_agent_with_a_sync_client_is_told_what_to_change(play):
    body = "openai.OpenAI(base_url=url, api_key=key, timeout=4, max_retries=0).models.list()"
    with pytest.raises(RuntimeError, match=r"(?s)env.agent has blocked.*plain def.*models.list"):
        play(body, "", timeout_s=0.1)


def test_an_agent_that_cannot_be_called_is_refused(tmp_path):
    (tmp_path / "agent.py").write_text("async def it(row): pass")
    with pytest.raises(ConfigError, match=r"with \(row, base_url, api_key\)"):
        load_driver(EnvSettings(agent=f"{tmp_path / 'agent.py'}:it"))
    for others in ({"fn": "a.py:b"}, {"tools": ["a.py:b"]}):
        with pytest.raises(ValueError, match="agent"):
            EnvSettings(agent="a.py:c", **others)


def test_the_example_agent_summarises():
    example = Path(__file__).parents[1] / "examples" / "summarising_agent.py"
    asked = {"name": "calculate", "arguments": {"left": 6, "operation": "*", "right": 7}}
    replies = [f"<tool_call>{json.dumps(asked)}</tool_call>", "6*7 is 42.", "It is 42"]
    row = {"prompt": "6*7?", "answer": 42}
    played = play_agent(f"{example}:solve", replies, row, args={"summarise_at": 100})
    assert [number for number, _ in played.turns] == [0, 0, 1]
    assert "42" in played.turns[1][1] and "Notes: 6*7 is 42." in played.turns[2][1]
    assert (played.ended.reward, played.ended.figures) == (1, {"env/summaries": 1})
