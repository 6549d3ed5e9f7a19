"""Tools with state, an MCP server's tools and their metrics, through the real `Episodes`."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from asyncrl import ConfigError, load_config
from asyncrl.config.env import EnvSettings
from asyncrl.launch.preflight.resolve import resolve_names
from asyncrl.tasks.envs.dialect import ToolCall
from asyncrl.tasks.envs.episode import Budget
from asyncrl.tasks.envs.episodes import Ended, Episodes
from asyncrl.tasks.envs.tools import Toolbox, tool_schemas
from asyncrl.tasks.tools.host import ToolsUnavailable
from asyncrl.trajectory import Ints, Prompt
from scripts.needed import needed
from tests.conftest import assert_sound, finish
from tests.support.audit import read_jsonl
from tests.support.cluster import wait_until
from tests.support.tiny import make_model
from tests.test_render import TURNS, renderer_with

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
SERVER = ROOT / "tests/made_up/mcp_server.py"
LOST = "The tool's state was lost"

TOOLS = '''
import asyncio, os, pathlib, subprocess, time
HERE, made = pathlib.Path(__file__).parent, []

class Counter:
    def __init__(self, row):
        made.append(self)
        self.total = 10 // row["n"] * len(made)
    def add(self, n: int, wait: float = 0) -> int:
        """Add a number.

        Args:
            n: The number.
            wait: The seconds to wait first.
        """
        time.sleep(wait)
        self.total += n
        return self.total
    async def crash(self):
        os._exit(1)
    def child(self):
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid
    def meet(self, count: int):
        return meet(count)
    def _hidden(self): ...
    @property
    def size(self): ...
    async def close(self):
        with open(HERE / "closed", "a") as file:
            print(self.total, file=file)

def meet(count: int):
    """Return when this many processes have arrived."""
    (HERE / "arrived").mkdir(exist_ok=True)
    (HERE / "arrived" / str(os.getpid())).touch()
    while not (HERE / "all").exists():
        if len(os.listdir(HERE / "arrived")) == count:
            (HERE / "all").touch()
        time.sleep(0.2)
    return os.getpid()

def add(n: int):
    return n

class Needy:
    def __init__(self, key): ...

class Empty:
    def close(self): ...

class Game:
    def reset(self, row): ...
    def step(self, action):
        return "Over", float(action), True

async def loop(row, generate):
    ids = generate.prompt
    while results := await generate.use_tools(turn := await generate(ids)):
        ids = ids + turn.tokens + results
    return float(turn.text)
'''


@pytest.fixture
def named(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return lambda name: f"{tmp_path / 'tools.py'}:{name}"


def calls(*asked):
    bodies = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in asked]
    return "".join(f"<tool_call>{body}</tool_call>" for body in bodies)


def play(settings, *scripts, row=None):
    """Play an episode for each script of turns, one after another. Return how each ended."""
    renderer, ended = renderer_with(TURNS, tools=tool_schemas(settings)), []
    tokenizer, reference = renderer.tokenizer, json.dumps({"row": row or {"n": 2}})
    with closing(Episodes(settings, renderer, start_s=120)) as episodes:
        for number, script in enumerate(map(iter, scripts)):
            prompt = Prompt("test", 0, Ints(tokenizer.encode("Go")), reference)
            episodes.start(number, prompt, Budget(50, 10000, len(tokenizer)))
            deadline = time.monotonic() + 120
            while len(ended) == number:
                assert time.monotonic() < deadline, "The episode hangs."
                time.sleep(0.01)
                for event in episodes.events():
                    if isinstance(event, Ended):
                        ended.append(event)
                    else:
                        turn = tokenizer.encode(next(script, "1") + "<|end|>")
                        event.answer.set_result((turn, "stop"))
    return ended


def results_of(ended):
    assert ended.error is None, ended.error
    return [each["content"] for each in json.loads(ended.chat) if each["role"] == "tool"]


def is_gone(pid):
    return not psutil.pid_exists(int(pid))


def test_a_class_is_described_by_its_public_methods(named):
    schemas = [each["function"] for each in tool_schemas(EnvSettings(tools=[named("Counter")]))]
    assert [schema["name"] for schema in schemas] == ["add", "child", "crash", "meet"]
    assert schemas[0]["description"] == "Add a number."
    parameters = [list(schema["parameters"]["properties"]) for schema in schemas]
    assert parameters == [["n", "wait"], [], [], ["count"]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["Needy"], "only row: missing a required argument: 'key'"),
        (["Empty"], "no public method"),
        (["Counter", "add"], "'add' comes from .*Counter and from .*add"),
    ],
)
def test_tools_that_cannot_work_are_refused(named, names, message):
    with pytest.raises(ConfigError, match=message):
        tool_schemas(EnvSettings(tools=list(map(named, names))))


def test_each_episode_has_its_own_state_and_its_calls_run_in_order(named, tmp_path):
    turn = calls(("add", {"n": 1, "wait": 0.2}), ("add", {"n": 10}), ("child", {}))
    script = [turn, calls(("add", {}), ("made_up", {}), ("add", {"n": 100}))]
    first, second, idle = play(EnvSettings(tools=[named("Counter")]), script, script, [])
    for ended in (first, second):
        one, two, child, wrong, unknown, three = results_of(ended)
        assert (one, two, three) == ("6", "16", "116") and is_gone(child)
        assert wrong.startswith("Error: TypeError") and "there is no tool made_up" in unknown
    assert (tmp_path / "closed").read_text() == "116\n116\n"

    counts = {name: x for name, x in first.figures.items() if x and "seconds" not in name}
    by_name = {"tools/calls/add": 4, "tools/errors/add": 1, "tools/calls/child": 1}
    assert counts == {"tools/calls": 6, "tools/errors": 2} | by_name
    assert first.figures["tools/seconds"] > first.figures["tools/seconds/add"] > 0.2
    assert idle.figures == dict.fromkeys(first.figures, 0)


def test_a_kill_or_a_crash_is_told_and_gives_a_fresh_instance(named):
    add = ("add", {"n": 1})
    script = [calls(add, ("add", {"n": 1, "wait": 600}), add, ("crash", {}), add)]
    (ended,) = play(EnvSettings(tools=[named("Counter")], timeout_s=1), script)
    before, overran, fresh, crashed, again = results_of(ended)
    assert before == fresh == again == "6"
    assert "env.timeout_s=1" in overran and LOST in overran
    assert "died" in crashed and LOST in crashed


def test_a_constructor_that_fails_is_no_observation(named):
    settings = EnvSettings(tools=[named("Counter")])
    (ended,) = play(settings, [calls(("add", {"n": 1}))], row={"n": 0})
    assert ended.finish == "error" and "ZeroDivisionError" in ended.error


@pytest.mark.parametrize("driver", ["Game", "loop"])
def test_tools_work_together_with_an_environment(named, driver):
    settings = EnvSettings(fn=named(driver), tools=[named("Counter")])
    (ended,) = play(settings, [calls(("add", {"n": 1})), calls(("add", {"n": 1})), "7"])
    assert (results_of(ended), ended.reward, ended.turns) == (["6", "7"], 7, 3)


@pytest.mark.parametrize("how", ["fails", "is cancelled", "loses its replica"])
def test_an_instance_is_closed_however_its_episode_ends(named, tmp_path, how):
    toolbox = Toolbox(EnvSettings(tools=[named("Counter")]), start_s=120)

    async def episode():
        async with toolbox.for_episode({"n": 2}, {}) as run:
            children.append(await run(ToolCall("child", {})))
            if how == "loses its replica":
                toolbox.close()
                assert is_gone(children[0])
            if how == "is cancelled":
                asyncio.get_running_loop().call_later(0.05, asyncio.current_task().cancel)
                await run(ToolCall("add", {"n": 0, "wait": 0.3}))
            raise LookupError

    children = []
    with closing(toolbox):
        with pytest.raises(asyncio.CancelledError if how == "is cancelled" else LookupError):
            asyncio.run(episode())
        assert (tmp_path / "closed").read_text() == "5\n" and is_gone(children[0])


@pytest.mark.parametrize("name", ["Counter", pytest.param("meet", marks=pytest.mark.extended)])
def test_256_episodes_are_in_their_tools_at_once(named, name):
    """No call returns before all have begun."""
    toolbox = Toolbox(EnvSettings(tools=[named(name)], max_concurrent=256), start_s=120)

    async def episode():
        async with toolbox.for_episode({"n": 2}, {}) as run:
            return int(await run(ToolCall("meet", {"count": 256})))

    async def all_episodes():
        return await asyncio.gather(*[episode() for _ in range(256)])

    with closing(toolbox):
        workers = set(asyncio.run(all_episodes()))
    assert len(workers) == 256 and all(map(is_gone, workers))


OWNER = """
import asyncio, sys
from types import SimpleNamespace as Call
from asyncrl.config.env import EnvSettings
from asyncrl.tasks.envs.tools import Toolbox
async def main():
    async with Toolbox(EnvSettings(tools=sys.argv[1:]), 120).for_episode({"n": 2}, {}) as run:
        print(await run(Call(name="child", arguments={})), flush=True)
        await run(Call(name="add", arguments={"n": 1, "wait": 600}))
asyncio.run(main())
"""


def test_no_process_outlives_a_killed_rollouter(named):
    words = [sys.executable, "-c", OWNER, named("Counter")]
    with psutil.Popen(words, stdout=subprocess.PIPE) as owner:
        child, descendants = int(owner.stdout.readline()), owner.children(recursive=True)
        owner.kill()
    assert child in [process.pid for process in descendants]

    def have_ended():
        alive = psutil.wait_procs(descendants, 0.1)[1]
        return all(process.status() == psutil.STATUS_ZOMBIE for process in alive)

    wait_until(have_ended)


def test_the_python_example_keeps_its_variables_for_one_episode():
    settings = EnvSettings(tools=[f"{ROOT}/examples/python_tool.py:Python"])
    codes = ["x = 6", "print('is')\nx * 7", "1 / 0", "", "import os; print(os.getcwd())"]
    script = [calls(("python", {"code": code})) for code in codes]
    first, second = map(results_of, play(settings, script, script[1:2]))
    assert first[:3] == ["(no output)", "is\n42", "Error: ZeroDivisionError: division by zero"]
    assert first[3] == "(no output)"
    assert "python-tool-" in first[4] and not Path(first[4]).exists()
    assert second == ["Error: NameError: name 'x' is not defined"]


def test_an_mcp_server_is_started_for_each_episode_and_called(named, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = load_config(None, ["env.mcp=[tests/made_up/mcp_server.py]", "env.timeout_s=2"])
    settings = resolve_names(config, data=False).env
    monkeypatch.chdir(tmp_path)
    add = tool_schemas(settings)[1]["function"]
    assert (add["description"], add["parameters"]["required"]) == (
        "Add a number to the total.",
        ["n"],
    )
    with pytest.raises(ConfigError, match=r"'add' comes from .* and from mcp_server\.py"):
        tool_schemas(settings.model_copy(update={"tools": [named("add")]}))

    two, pid = ("add", {"n": 2}), ("act", {"how": "well"})
    script = [calls(two, ("add", {"n": -1})), calls(("add", {}), two, ("draw", {}), pid)]
    broken = [calls(two, ("act", {"how": "crash"}), two, pid, ("act", {"how": "hang"}))]
    first, second = play(settings, script, broken)
    one, refused, wrong, total, drawn, server = results_of(first)
    assert (one, total) == ("The total is 2.", "The total is 4.") and is_gone(server)
    assert refused.startswith("Error: ") and "negative" in refused and wrong.startswith("Error: ")
    assert drawn == "A dot:\n[The result has image/png data, which cannot be shown.]"
    assert (first.figures["tools/calls/add"], first.figures["tools/errors"]) == (4, 2)
    one, crashed, fresh, server, overran = results_of(second)
    assert one == fresh == "The total is 2." and LOST in crashed
    assert "env.timeout_s=2" in overran and is_gone(server)


@pytest.mark.extended
def test_episodes_share_a_stateless_server():
    settings = EnvSettings(mcp=[{"command": str(SERVER), "stateless": True}])
    script = [calls(("act", {"how": "well"}))]
    first, second = map(results_of, play(settings, script, script))
    assert first == second and is_gone(first[0])


@pytest.mark.extended
def test_a_run_trains_with_a_class_and_a_server(start, tmp_path):
    known = [calls(("python", {"code": "6*7"})), calls(("add", {"n": 1}))]
    make_model(tmp_path / "model", known=[call.replace(" ", "") for call in known])
    settings = [f"model.path={tmp_path / 'model'}", "run.steps=2", "rollout.max_new_tokens=96"]
    settings += [f"env.tools=['{ROOT}/examples/python_tool.py:Python']", "env.max_concurrent=2"]
    run = finish(start(*settings, f"env.mcp=[{{command: '{SERVER}', stateless: true}}]"))
    assert_sound(run.folder)
    rows = read_jsonl(run.folder / "metrics.jsonl")
    for name in ("python", "add"):
        assert sum(row[f"tools/calls/{name}"] for row in rows) > 0
        assert sum(row[f"tools/errors/{name}"] for row in rows) == 0


def test_an_mcp_server_at_a_url_is_called_and_its_outage_is_no_observation(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [sys.executable, SERVER, str(listener.fileno())]
        server = subprocess.Popen(words, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp?token=hush-hush"

    async def episode(toolbox):
        async with toolbox.for_episode({}, {}) as run:
            assert await run(ToolCall("add", {"n": 3})) == "The total is 3."
            assert (await run(ToolCall("add", {"n": "x"}))).startswith("Error: ")
            assert await run(ToolCall("act", {"how": "\ud800"})) == str(server.pid)
            await run(ToolCall("add", {"n": 500}))
            with pytest.raises(ToolsUnavailable, match="HTTP 503"):
                await run(ToolCall("add", {"n": 1}))
            server.kill()
            server.wait()
            with pytest.raises(ToolsUnavailable) as raised:
                await run(ToolCall("add", {"n": 1}))
            assert "hush-hush" not in str(raised.value)

    try:
        with pytest.raises(ConfigError, match=r"tools of http://127.0.0.1:\d+: .*HTTP 401"):
            tool_schemas(EnvSettings(mcp=[url]))
        monkeypatch.setenv("COUNTER_KEY", "sesame")
        settings = EnvSettings(mcp=[{"url": url, "api_key_env": "COUNTER_KEY"}])
        with closing(Toolbox(settings, start_s=120)) as toolbox:
            asyncio.run(episode(toolbox))
    finally:
        server.kill()
        server.wait()


def test_run_installs_the_sdk_for_a_server():
    assert needed("train", "env.mcp=[server.py]") == ["mcp"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("''", "either a url or a command"),
        ("{url: 'http://127.0.0.1', command: x}", "either a url or a command"),
        ("'ws://127.0.0.1'", "must start with http"),
        ("KEY=1 server", "has no shell"),
        ("{command: x, api_key_env: KEY}", "only for a url"),
        ('"x \'"', "No closing quotation"),
    ],
)
def test_a_bad_entry_of_mcp_is_refused(entry, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, [f"env.mcp=[{entry}]"])
