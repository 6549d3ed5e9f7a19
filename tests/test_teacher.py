"""A teacher's values, its failures, its checks and its placement. No test starts a whole run."""

import asyncio
import json
import socket
import tempfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from asyncrl import load_config
from asyncrl.config.distillation import teacher_servers
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError
from asyncrl.launch import orders
from asyncrl.launch.local import local_resources
from asyncrl.launch.placement import check_local_gpus, fewest_nodes
from asyncrl.launch.preflight import preflight
from asyncrl.launch.preflight.describe import describe
from asyncrl.launch.preflight.teachers import check_teachers
from asyncrl.launch.slurm.script import sbatch_script
from asyncrl.queue.teacher_kl import teacher_kl
from asyncrl.records.sinks import without_secrets
from asyncrl.role import TeacherFacts
from asyncrl.rollout.engines.sglang import options
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.rollout.teacher import model as teacher_model
from asyncrl.rollout.teacher.gate import TeacherGate
from asyncrl.rollout.teacher.protocol import TeacherApi
from asyncrl.tasks.rewards.endpoint import open_session
from asyncrl.trajectory import Floats, Ints, Prompt, Trajectory
from asyncrl.wire import messages as m
from tests.support import reference
from tests.support.cluster import wait_until
from tests.support.tiny import WORDS, make_model
from tests.test_supervisor import Roles

PROMPT = [3, 9, 10, 11, 12, 0, 4]
# Responses that begin alike, repeat one another, have one token, and hold the last id.
RESPONSES = [[20, 21, 22, 23, 1], [20, 21, 30], [20, 21, 30], [7], [63, 63, *range(5, 40)]]
SECRET = "hunter2hunter2"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """This model is larger than the task's, and its embedding has spare rows."""
    return make_model(tmp_path_factory.mktemp("teacher"), seed=5, hidden_size=64, vocab_size=128)


def expected(folder):
    plain = reference.load(folder)
    values = [reference.logprobs_of(plain, PROMPT, tokens).tolist() for tokens in RESPONSES]
    return [pytest.approx(each, abs=1e-4) for each in values]


def checked(task, *settings, purpose="train"):
    return preflight(load_config(None, [*task, *settings]), purpose)


@pytest.mark.slow
@pytest.mark.parametrize("attention", [{}, {"attention": "sdpa"}], ids=["packed", "plain"])
def test_the_embedded_teacher_equals_transformers(teacher, monkeypatch, attention):
    monkeypatch.setitem(teacher_model.LOGITS_AT_ONCE, "cpu", 3 * 128)
    monkeypatch.setitem(teacher_model.PACK_TOKENS, "cpu", 30)
    facts = TeacherFacts(128, 2048, str(teacher), **attention)
    model = teacher_model.TeacherModel(facts, "cpu", "float32")
    sequences = [
        teacher_model.ScoredSequence(np.array(PROMPT + tokens, np.int32), len(PROMPT))
        for tokens in RESPONSES
    ]
    for first, wanted in enumerate(expected(teacher)):
        assert model.score_one_pack(sequences[first:] + sequences[:first])[0] == wanted
    # Four sequences fit one pack only if their prompt is computed once.
    assert (len(model.score_one_pack(sequences)) == 4) == (not attention)


@pytest.mark.slow
def test_a_real_sglang_server_by_url(task, teacher, tmp_path, sglang_python, monkeypatch):
    run = checked(task, "rollout.engine=sglang")
    usual = options.server_options
    as_users_start_it = {"load_format": "auto", "skip_tokenizer_init": False}
    monkeypatch.setattr(options, "server_options", lambda *x: usual(*x) | as_users_start_it)
    with tempfile.TemporaryDirectory() as scratch:  # a short path, since it holds sockets
        server = Server(run.config, run.model, teacher, Path(scratch), tmp_path / "log", seed=0)
        url = server.url.replace("//", f"//:{server.api_key}@")

        async def ask():
            async with open_session(200) as session, asyncio.timeout(300):
                api = TeacherApi(url, session)
                cold = await asyncio.gather(*(api.logprobs(PROMPT, x) for x in RESPONSES))
                return cold, [await api.logprobs(PROMPT, x) for x in RESPONSES]

        try:
            for values in asyncio.run(ask()):  # The second time, the prefix cache holds them all.
                assert [each.tolist() for each in values] == expected(teacher)
            with_url = checked(task, f"algo.teacher={url}")
            assert [x for x in with_url.warnings if "teacher" in x] == []
            assert server.api_key not in "".join(describe(with_url))
            with pytest.raises(ConfigError, match="may have"):
                checked(task, f"algo.teacher={url}", "rollout.max_new_tokens=2030")
            other = make_model(tmp_path / "other", known=[*WORDS[:-2], "w58", "w57"])
            with pytest.raises(ConfigError, match="the id 62 is 'w57' in the teacher"):
                checked(task, f"algo.teacher={url}", f"model.path={other}")
        finally:
            server.stop()


@pytest.mark.slow
def test_preflight_takes_spare_rows_and_a_relative_path(task, teacher, monkeypatch):
    monkeypatch.chdir(teacher.parent)
    data = task[1].partition("=")[2]
    sources = f"data.train=[{{path: {data}, name: a}}, {{path: {data}, teacher: {teacher}/}}]"
    run = checked(task, f"algo.teacher={teacher.name}", sources, f"data.eval={data}")
    assert teacher_servers(run.config) == [str(teacher)]
    assert any(line.startswith(f"teacher  {teacher} (1 x embedded") for line in describe(run))
    assert any("has no kl/teacher" in warning for warning in run.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "setting", "problem"),
    [
        ({"known": [*WORDS[:-2], "w58", "w57"]}, None, "'w57' is 63 in the teacher, and 62 in"),
        ({"max_position_embeddings": 16}, None, "it takes 16 tokens"),
        ({}, "teacher.tensor_parallel=2", "needs rollout.engine=sglang"),
        ({}, "algo.teacher=./absent", "The teacher ./absent: there is no folder"),
        ({}, f"algo.teacher=ftp://:{SECRET}@host", "must look like"),
    ],
)
def test_preflight_refuses(task, tmp_path, changes, setting, problem):
    folder = make_model(tmp_path / "teacher", **changes)
    with pytest.raises(ConfigError, match=problem) as refusal:
        checked(task, f"algo.teacher={folder}", *filter(None, [setting]))
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("named", "problem"), [("null", "algo.teacher is not"), ("http://teacher.invalid", "is a URL")]
)
def test_a_servers_setting_is_refused_if_no_teacher_is_served(named, problem):
    config = load_config(None, [f"algo.teacher={named}", "teacher.replicas=2"])
    with pytest.raises(ConfigError, match=problem):
        check_teachers(config, None, None, "train")


@pytest.mark.slow
def test_a_teacher_is_refused_for_prompts_with_images(task, teacher):
    config = load_config(None, [*task, f"algo.teacher={teacher}"])
    prepared = SimpleNamespace(train=[SimpleNamespace(image_rows=1)], eval=[])
    with pytest.raises(ConfigError, match=r"only text, and .*data\.jsonl has images"):
        check_teachers(config, None, prepared, "train")


@pytest.mark.slow
def test_an_unreachable_url_is_refused_only_when_training_starts(task):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        setting = f"algo.teacher=http://:{SECRET}@127.0.0.1:{closed.getsockname()[1]}?k={SECRET}"
        with pytest.raises(ConfigError, match="cannot score tokens") as refusal:
            checked(task, setting)
        run = checked(task, setting, purpose="check")
    shown = f"{refusal.value} {describe(run)} {without_secrets(run.config)}"
    assert ("is not checked" in shown, SECRET in shown) == (True, False)


class ScriptedTeacher(BaseHTTPRequestHandler):
    """It gives each token minus its id, once its server's script of mishaps is used up."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        values = [-float(x) for x in request["input_ids"][request["logprob_start_len"] :]]
        mishap = self.server.script.pop(0) if self.server.script else None
        if mishap == "silence":
            self.server.has_ended.wait(30)
            return
        values = {"null": [*values[:-1], None], "short": values[:-1]}.get(mishap, values)
        rows = [[value, 0, None] for value in values]
        reply = {"meta_info": {"input_token_logprobs": rows}}
        is_status = isinstance(mishap, int)
        self.send_response(mishap if is_status else 200)
        self.end_headers()
        self.wfile.write(json.dumps(self.headers["Authorization"] if is_status else reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted(monkeypatch):
    """Yield a function that passes an episode of two sequences through a gate."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedTeacher)
    server.has_ended = threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://:{SECRET}@127.0.0.1:{server.server_port}"

    def through_gate(script, *settings, cancels=False):
        server.script, sent = list(script), []
        role = SimpleNamespace(
            config=load_config(None, [f"algo.teacher={url}", *settings]),
            spec=SimpleNamespace(model=SimpleNamespace(teachers={url: TeacherFacts(64, 100)})),
            heartbeat=SimpleNamespace(advance=lambda: None, say=lambda text: None),
        )
        further = [Trajectory(Ints([8]), prompt=Ints([5, 6]))]
        episode = Trajectory(Ints([20, 21]), further=further)
        task = m.Task(7, Prompt("data", 0, Ints(PROMPT), "{}"), episode, m.Sampling(9, 1.0), 0)
        with closing(TeacherGate(role, SimpleNamespace(send=sent.append))) as gate:
            gate.ask(task)
            running = SimpleNamespace(outside=SimpleNamespace(seconds=1.0))
            gate.send(running, m.Scored(7, 2, 0.5, None))
            if cancels:
                gate.cancel(7)
            wait_until(lambda: gate.send_answered() or not gate.held)
        return sent

    with socket.socket() as closed:  # A request through this proxy would fail.
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield through_gate
    server.has_ended.set()
    server.shutdown()
    server.server_close()


@pytest.mark.slow
@pytest.mark.parametrize("script", [[], [503, 429, 503, 503], ["null"], [400]])
def test_every_sequence_gets_its_values_before_the_score(scripted, script):
    *parts, scored = scripted(script)
    found = [(x.sequence, np.frombuffer(x.content, np.float32).tolist()) for x in parts]
    assert (found, scored.reward, scored.error) == ([(0, [-20, -21]), (1, [-8])], 0.5, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "problem"),
    [
        ("null", "not finite"),
        ("short", "values for"),
        ("silence", "teacher.timeout_s=0.5"),
        (401, "answered 401"),
        (503, "waited for until 0.2 s"),
    ],
)
def test_a_failure_voids_the_reward_and_says_why(scripted, mishap, problem):
    timeout = "teacher.timeout_s=0.5" if mishap == "silence" else "teacher.timeout_s=60"
    (scored,) = scripted([mishap] * 50, timeout, "teacher.outage_s=0.2")
    assert (scored.reward, scored.teacher_failed) == (None, True)
    assert (problem in scored.error, SECRET in scored.error) == (True, False)


@pytest.mark.slow
def test_a_cancelled_lease_sends_nothing(scripted):
    assert scripted(["silence"] * 2, cancels=True) == []


def test_the_held_out_kl_is_a_mean_over_the_sampled_tokens():
    def sequence(own, teachers, **fields):
        streams = {"teacher_logprobs": np.float32(teachers).tobytes()}
        return Trajectory(Ints([5] * len(own)), Floats(own), streams=streams, **fields)

    further = [sequence([-1], [-7])]
    episode = sequence([-1, 0, -2], [-2, -50, -4], observations=[(1, 2)], further=further)
    unscored = Trajectory(Ints([5]), Floats([-9]))
    assert teacher_kl([episode, unscored]) == {"kl/teacher": (1 + 2 + 6) / 3}
    assert teacher_kl([unscored]) == {}


def test_teachers_are_placed_and_counted(tmp_path):
    sources = "[{path: a}, {path: b, teacher: /small}, {path: c, teacher: 'http://host:1'}, d]"
    settings = [f"data.train={sources}", "algo.teacher=/large", "rollout.engine=sglang"]
    settings += ["teacher.replicas=2", "teacher.tensor_parallel=4", "learner.data_parallel=4"]
    config = load_config(None, [*settings, "run.device=cuda", f"run.dir={tmp_path}"])
    assert teacher_servers(config) == ["/large", "/large", "/small", "/small"]
    assert [[x.team for x in node] for node in fewest_nodes(config)] == [
        ["learner", "teacher-0"],
        ["teacher-1", "teacher-2"],
        ["teacher-3", "rollout-0"],
    ]
    assert "#SBATCH --nodes=3\n" in sbatch_script(config)
    gpus = list(map(str, range(21)))
    assert local_resources(config, "teacher", 1, gpus).gpus == ["8", "9", "10", "11"]
    assert local_resources(config, "rollout", 0, gpus).gpus == ["20"]
    with pytest.raises(ConfigError, match="needs 21 GPUs"):
        check_local_gpus(config, 1, 20)
    config.cluster.gpus_per_node = 2
    with pytest.raises(ConfigError, match="does not fit on a node"):
        fewest_nodes(config)


@pytest.mark.parametrize("fault", [Roles.end, Roles.freeze])
def test_a_teacher_is_restarted_alone_and_then_ends_the_run_with_a_save(fault):
    roles = Roles("algo.teacher=/model", "faults.max_restarts=1", "faults.frozen_s=1")
    fault(roles, "teacher-0")
    roles.wait(2)
    assert (roles.of(orders.KillRoles), roles.supervisor.restarts) == ([(["teacher-0"],)], 1)
    roles.status = m.QueueStatus("address", roles.status.phase, 3, {}, {}, {})
    fault(roles, "teacher-0")
    roles.wait(2)
    assert roles.of(orders.TellQueue) == [(m.Halt(),)]
    assert "teacher-0" in roles.supervisor.failure


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_evaluation_starts_a_teacher_only_if_it_can_estimate_the_kl(temperature):
    settings = ["algo.teacher=/model", "data.eval=arithmetic", f"eval.temperature={temperature}"]
    assert ("teacher-0" in Roles(*settings, mode=Mode.EVALUATE).processes) == bool(temperature)
