"""These tests compare both engines with transformers, through the rollouter's interface."""

import asyncio
import itertools
import signal
import socket
import tempfile
import time
import urllib.error
import urllib.request
from collections import defaultdict
from contextlib import closing

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache

from asyncrl import RunError, load_config
from asyncrl.config.schema import ModelSettings
from asyncrl.launch.preflight import preflight
from asyncrl.models.source import open_architecture, save_model_files
from asyncrl.rollout.engines.embedded import EmbeddedEngine
from asyncrl.rollout.engines.interface import Request
from asyncrl.rollout.engines.sampler import draw, seeded_uniform
from asyncrl.rollout.engines.sglang.engine import SglangEngine
from asyncrl.rollout.engines.sglang.events import read_events
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.trajectory import Trajectory
from asyncrl.weights.buckets import as_buckets
from asyncrl.weights.collective_receiver import CollectiveReceiver, PendingBroadcast
from asyncrl.weights.collective_sender import Broadcaster
from asyncrl.weights.sender import WeightSender
from asyncrl.wire.messages import ReplicaHello, Serve
from tests.learner.common import MODELS
from tests.support import reference
from tests.support.tiny import make_model

KEY = b"key"
PROMPT = [3, 9, 10, 11, 12, 0, 4]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """These are two unrelated sets of weights, each as a folder and as a transformers model."""
    folders = [make_model(tmp_path_factory.mktemp("version"), seed=seed) for seed in (1, 2)]
    return [(folder, reference.load(folder)) for folder in folders]


def prepare(task, folder, *overrides):
    """Check the task, write its model files, and return an engine's first three arguments."""
    checked = preflight(load_config(None, [*task, "rollout.max_new_tokens=200", *overrides]))
    save_model_files(checked.source, folder)
    return checked.config, checked.model, folder


@pytest.fixture(scope="module")
def embedded(task, tmp_path_factory):
    return EmbeddedEngine(*prepare(task, tmp_path_factory.mktemp("embedded")), seed=0)


@pytest.fixture(scope="module")
def sglang(task, tmp_path_factory, sglang_python):
    settings = ["rollout.engine=sglang", "rollout.sglang_args.max_running_requests=12"]
    settings.append("weights.cache=keep")  # a server for either: the engine's own flag decides
    config, model, folder = prepare(task, tmp_path_factory.mktemp("sglang"), *settings)
    config = config.model_copy(deep=True)
    config.faults.frozen_s = 3
    with tempfile.TemporaryDirectory() as scratch:  # a short path, since it holds sockets
        server = Server(config, model, folder, scratch, folder / "log", seed=0)
        with closing(SglangEngine(server, model)) as engine:
            yield engine


@pytest.fixture(params=["embedded", pytest.param("sglang", marks=pytest.mark.slow)])
def engine(request):
    return request.getfixturevalue(request.param)


def sample(
    engine, jobs, between_polls=lambda responses: None, top_p=1.0, seeds=None, intervals=(1, 7)
):
    """Run jobs to their ends. Each job is a prompt, a limit and a temperature."""
    responses = defaultdict(Trajectory)
    for number, (prompt, limit, temperature) in enumerate(jobs):
        seed = (seeds or {}).get(number)
        request = Request(number, list(prompt), limit, temperature, top_p, seed=seed)
        request.report_every = intervals[number % len(intervals)]
        engine.submit(request)
    while sum(response.finish is not None for response in responses.values()) < len(jobs):
        for output in engine.poll():
            assert output.id < len(jobs)
            assert responses[output.id].finish is None
            responses[output.id].extend(output.tokens, output.logprobs, output.version)
            responses[output.id].finish = output.finish
        between_polls(responses)
    return [responses[number] for number in range(len(jobs))]


def assert_sampled_by_their_versions(jobs, responses, versions):
    for (prompt, limit, temperature), response in zip(jobs, responses, strict=True):
        with torch.no_grad():
            under_each = [
                reference.logprobs_of(model, prompt, response.tokens, temperature)
                for _, model in versions
            ]
        expected = [float(under_each[v % 2][place]) for place, v in enumerate(response.versions)]
        assert list(response.logprobs) == pytest.approx(expected, abs=1e-4)
        assert 1 not in response.tokens[:-1]
        assert response.finish == ("stop" if response.tokens[-1] == 1 else "length")
        assert len(response.tokens) == limit or response.finish == "stop"
        assert len(response.tokens) <= limit


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_logprobs_match_transformers(engine, versions, temperature):
    engine.load(versions[0][0], 0)
    jobs = [(PROMPT[: 3 + number % 5], 1 + 5 * number, temperature) for number in range(16)]
    responses = sample(engine, jobs)
    assert_sampled_by_their_versions(jobs, responses, versions)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_the_embedded_engine_takes_every_family(task, tmp_path, name):
    folder = make_model(tmp_path / "model", **MODELS[name])
    engine = EmbeddedEngine(*prepare(task, tmp_path / "files", f"model.path={folder}"), seed=0)
    engine.load(folder, 0)
    jobs = [(PROMPT, 30, 1.0)] * 3
    assert_sampled_by_their_versions(jobs, sample(engine, jobs), [(folder, reference.load(folder))])


def test_responses_that_begin_alike_part_ways_and_end_alone(embedded, versions):
    embedded.load(versions[0][0], 0)
    jobs = [(PROMPT, 4 + number, (0.05, 0.1)[number % 2]) for number in range(24)]
    responses = sample(embedded, jobs)
    assert_sampled_by_their_versions(jobs, responses, versions)
    beginnings = [len({tuple(x.tokens[:length]) for x in responses}) for length in (1, 4)]
    assert 1 < beginnings[0] < beginnings[1] < len(jobs)


def test_a_replayed_length_goes_past_the_stop_token(engine, versions):
    engine.load(versions[0][0], 0)
    tokens = defaultdict(list)
    for number in range(8):
        engine.submit(Request(number, list(PROMPT), 100, 2.0, may_stop=False))
    finishes = []
    while len(finishes) < 8:
        for output in engine.poll():
            tokens[output.id] += output.tokens
            finishes += [output.finish] if output.finish else []
    assert [len(each) for each in tokens.values()] == [100] * 8
    assert any(1 in each[:-1] for each in tokens.values())


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_seed_fixes_a_response_whatever_runs_beside_it(engine, versions, top_p):
    engine.load(versions[0][0], 0)
    job = (PROMPT, 12, 1.0)
    first = sample(engine, [job] * 2, top_p=top_p, seeds={0: 2**62 + 5, 1: 6})
    second = sample(engine, [job] * 5, top_p=top_p, seeds={4: 2**62 + 5, 2: 6})
    assert [x.tokens for x in first] == [second[4].tokens, second[2].tokens]
    assert len({tuple(x.tokens) for x in second}) == 5
    if top_p == 1:
        assert_sampled_by_their_versions([job] * 5, second, versions)


def test_temperature_zero_is_greedy(engine, versions):
    folder, model = versions[0]
    engine.load(folder, 0)
    greedy, _ = sample(engine, [(PROMPT, 10, 0.0), (PROMPT, 10, 1.0)])
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=10, do_sample=False)
    assert list(greedy.tokens) == expected[0, len(PROMPT) :].tolist()


def test_a_small_top_p_is_greedy(engine, versions):
    folder, model = versions[0]
    engine.load(folder, 0)
    (nucleus,) = sample(engine, [(PROMPT, 10, 1.0)], top_p=0.001)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=10, do_sample=False)
    assert list(nucleus.tokens) == expected[0, len(PROMPT) :].tolist()


def wound_up(engine, request):
    """Wind a request up after its first tokens, and return all of its outputs."""
    engine.submit(request)
    outputs = []
    while not outputs:
        outputs += engine.poll()
    engine.wind_up(request.id)
    while outputs[-1].finish is None:
        outputs += engine.poll()
    return outputs


def test_a_wound_up_request_ends_soon(engine, versions):
    engine.load(versions[0][0], 0)
    outputs = wound_up(engine, Request(200, list(PROMPT), 1500, 1.0, may_stop=False))
    assert sum(len(output.tokens) for output in outputs) < 1500


def test_a_cancelled_request_ends_and_the_others_go_on(engine, versions):
    engine.load(versions[0][0], 0)
    for number in range(100, 108):
        engine.submit(Request(number, list(PROMPT), 200, 1.0))
    while not engine.poll():
        pass
    for number in range(100, 108):
        engine.cancel(number)
    jobs = [(PROMPT, 30, 1.0)] * 4
    assert_sampled_by_their_versions(jobs, sample(engine, jobs), versions)
    engine.load(versions[0][0], 0)
    assert [engine.poll() for _ in range(5)] == [[]] * 5


@pytest.fixture
def feed(task, task_folder, tmp_path):
    """This fixture gives versions as a learner of two stages broadcasts them."""
    model = open_architecture(ModelSettings(path=str(task_folder / "model")))
    senders = [WeightSender(KEY, "127.0.0.1", Broadcaster(tmp_path, "cpu", 1, 60)) for _ in "ab"]
    receiver = CollectiveReceiver(
        ReplicaHello("a", 0), KEY, model, PendingBroadcast("float32", "gloo", 1, 60, [])
    )

    def feed(folder, version):
        tensors = list(load_file(folder / "model.safetensors").items())
        for stage, sender in enumerate(senders):
            sender.offer(version, as_buckets(tensors[stage::2], "float32", 30_000), keep=False)
        receiver.want(Serve(version, [sender.address for sender in senders]))
        return receiver.poll().weights

    yield feed
    for sender in senders:
        sender.close()


def on_a_kept_cache(prompt, response, versions, resent):
    """transformers keeps its cache too, and changes models where the tags say."""
    context, cache, expected = [*prompt, *response.tokens], DynamicCache(), []
    for number, (version, tokens) in enumerate(itertools.groupby(response.versions)):
        cache = DynamicCache() if number <= resent else cache
        count = len(list(tokens))
        end = len(prompt) + len(expected) + count - 1
        ids = torch.tensor([context[cache.get_seq_length() : end]])
        with torch.no_grad():
            logits = versions[version % 2][1](ids, cache=cache).logits[0, -count:]
        chosen = context[end - count + 1 : end + 1]
        expected += logits.log_softmax(-1)[range(count), chosen].tolist()
    return list(response.logprobs) == pytest.approx(expected, abs=1e-4)


def assert_sampled_on_a_kept_cache(jobs, responses, versions):
    """A request whose first token was on its way at an update is sent again, and may start anew."""
    kept = 0
    for (prompt, _, _), response in zip(jobs, responses, strict=True):
        updates = len(set(response.versions)) - 1
        fitting = (n for n in range(updates + 1) if on_a_kept_cache(prompt, response, versions, n))
        resent = next(fitting, None)
        assert resent is not None
        kept += updates - resent
    assert kept


@pytest.mark.parametrize(
    ("name", "transport", "cache"),
    [
        ("embedded", "staged", "recompute"),
        ("embedded", "staged", "keep"),
        pytest.param("sglang", "staged", "recompute", marks=pytest.mark.slow),
        pytest.param("sglang", "collective", "recompute", marks=pytest.mark.slow),
        pytest.param("sglang", "staged", "keep", marks=pytest.mark.slow),
        pytest.param("sglang", "collective", "keep", marks=pytest.mark.slow),
    ],
)
def test_requests_run_on_across_many_updates(
    request, monkeypatch, feed, versions, name, transport, cache
):
    """There are more requests than run at once, with a prefix that any stale cache would hit."""
    engine, version, seen = request.getfixturevalue(name), 0, []
    engine.load(versions[0][0], 0)
    monkeypatch.setattr(engine, "_keeps_cache", cache == "keep")
    check = assert_sampled_on_a_kept_cache if cache == "keep" else assert_sampled_by_their_versions

    def update(responses):
        nonlocal version
        if any(response.versions[-1:].tolist() == [version] for response in responses.values()):
            version += 1
            folder = versions[version % 2][0]
            engine.load(feed(folder, version) if transport == "collective" else folder, version)

    jobs = [(PROMPT, 40, 1.0)] * 16
    while version < (100 if cache == "recompute" else 15):  # whose reference is far slower
        responses = sample(engine, jobs, update)
        check(jobs, responses, versions)
        seen += responses
    assert sum(len(set(response.versions)) > 2 for response in seen) > 8
    assert {response.finish for response in seen} == {"stop", "length"}


@pytest.mark.slow
def test_the_server_gathers_tokens_after_the_first(sglang, versions):
    sglang.load(versions[0][0], 0)
    sglang.submit(Request(0, list(PROMPT), 100, 1.0, may_stop=False, report_every=32))
    outputs = []
    while not outputs or not outputs[-1].finish:
        outputs += sglang.poll()
    # Events that wait for the HTTP process are joined, so that some of these ends may be missing.
    ends = set(itertools.accumulate(len(output.tokens) for output in outputs))
    assert {100} < ends <= {1, 33, 65, 97, 100}


@pytest.mark.slow
def test_an_id_may_be_used_again_while_its_answer_is_still_open(sglang, versions, monkeypatch):
    begun = []

    async def ends_late(response):
        """The first answer ends only when the second has begun."""
        begun.append(response)
        async for event in read_events(response):
            yield event
        while len(begun) < 2:
            await asyncio.sleep(0.001)

    monkeypatch.setattr("asyncrl.rollout.engines.sglang.engine.read_events", ends_late)
    sglang.load(versions[0][0], 0)
    for limit in (1, 60):
        jobs = [(PROMPT, limit, 1.0)]
        assert_sampled_by_their_versions(jobs, sample(sglang, jobs, seeds={0: 5}), versions)


def assert_a_wound_up_request_reports_its_routes(engine):
    wanted = {"may_stop": False, "wanted_streams": {"routes": 0}, "report_every": 8}
    outputs = wound_up(engine, Request(1, list(PROMPT), 1500, 1.0, **wanted))
    tokens = sum(len(output.tokens) for output in outputs)
    routes = b"".join(output.streams.get("routes", b"") for output in outputs)
    assert (tokens < 1500, len(routes)) == (True, 4 * (len(PROMPT) + tokens - 1))


@pytest.mark.slow
def test_routes_come_once_and_are_those_of_the_version_that_read_each_token(
    task, tmp_path, sglang_python
):
    folders = [make_model(tmp_path / f"{seed}", "qwen3_moe", seed) for seed in (1, 2)]
    settings = [f"model.path={folders[0]}", "rollout.engine=sglang", "learner.replay_routing=true"]
    config, model, files = prepare(task, tmp_path / "files", *settings)
    response, routes, version = Trajectory(), b"", 0
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(config, model, files, scratch, files / "log", seed=0)
        with closing(SglangEngine(server, model)) as engine:
            engine.load(folders[0], 0)
            wanted = {"may_stop": False, "wanted_streams": {"routes": 0}, "report_every": 16}
            engine.submit(Request(0, list(PROMPT), 200, 1.0, **wanted))
            while response.finish is None:
                for output in engine.poll():
                    response.extend(output.tokens, output.logprobs, output.version)
                    response.finish = output.finish
                    routes += output.streams.get("routes", b"")
                if response.versions.count(version) > 16:
                    version += 1
                    engine.load(folders[version % 2], version)
            assert_a_wound_up_request_reports_its_routes(engine)
    inputs = torch.tensor([[*PROMPT, *response.tokens[:-1]]])
    readers = [0] * (len(PROMPT) - 1) + list(response.versions)
    chosen = []
    for folder in folders:
        with torch.no_grad():
            logits = reference.load(folder)(inputs, output_router_logits=True).router_logits
        chosen.append(torch.stack(logits, 1).topk(2).indices.sort().values)
    expected = torch.stack([chosen[reader % 2][place] for place, reader in enumerate(readers)])
    reported = torch.tensor(list(routes)).view(-1, 2, 2).sort().values
    assert len(set(response.versions)) > 1
    assert reported.tolist() == expected.tolist()


def test_a_prompt_is_computed_once_for_its_group(embedded, versions):
    embedded.load(versions[0][0], 0)
    seen = []
    embedding = embedded._model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel())):
        sample(embedded, [(PROMPT, 1, 1.0)] * 8)
    assert seen == [len(PROMPT)]


@pytest.mark.parametrize(
    "stand_in", ["read keys; exec sleep 60", "read keys"], ids=["starting", "dead"]
)
def test_no_other_program_can_take_the_servers_port(tmp_path, stand_in):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{stand_in}\n")
    python.chmod(0o755)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    config = load_config(None, ["rollout.engine=sglang", f"rollout.sglang_python={python}"])
    server = Server(config, None, tmp_path, tmp_path, tmp_path / "log", seed=0)
    address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
    try:
        if "sleep" not in stand_in:
            server._process.wait(timeout=60)
        for reuses_port in (False, True):
            with pytest.raises(OSError, match="Address already in use"):
                socket.create_server(address, reuse_port=reuses_port).close()
    finally:
        server.stop()


@pytest.mark.parametrize("is_seeded", [False, True])
def test_draws_follow_the_distribution(is_seeded):
    logits = torch.tensor([2.0, -torch.inf, 0.0, 1.0]).repeat(200, 1)
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(200, 100, generator=generator)
    if is_seeded:
        uniform = torch.tensor([[seeded_uniform(x, at) for at in range(100)] for x in range(200)])
    tokens, _ = draw(logits.clone(), torch.full((200, 1), 2.0), uniform)
    shares = tokens.flatten().bincount() / tokens.numel()
    assert shares.tolist() == pytest.approx((logits[0] / 2).softmax(0).tolist(), abs=0.01)
    assert shares[1] == 0


@pytest.mark.slow
def test_the_server_is_closed_to_strangers(sglang):
    server = sglang._server
    for route in ("/generate", "/update_weights_from_disk", "/abort_request"):
        request = urllib.request.Request(server.url + route, data=b"{}")
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(request, timeout=30)
        assert refusal.value.code in (401, 403)
    visible = server._log.read_text()
    for process in server._processes():
        visible += " ".join(process.cmdline())
        assert {link.laddr.ip for link in process.net_connections("inet")} <= {"127.0.0.1"}
    assert server.api_key not in visible
    assert server.admin_key not in visible


@pytest.mark.slow
def test_a_token_outside_the_vocabulary_never_reaches_the_server(sglang):
    with pytest.raises(RunError, match="vocabulary"):
        sglang.submit(Request(0, [3, 64], 4, 1.0))


@pytest.mark.slow
def test_a_frozen_server_is_noticed(sglang, versions):
    """This is the last test of the server, which does not survive it."""
    server = sglang._server
    sglang.load(versions[0][0], 0)
    scheduler = next(p for p in server._processes() if "sched" in p.name())
    scheduler.send_signal(signal.SIGSTOP)
    with pytest.raises(RuntimeError, match="frozen"):
        sample(sglang, [(PROMPT, 10, 1.0)])
    server.stop()
    time.sleep(1)
    assert not scheduler.is_running() or scheduler.status() == psutil.STATUS_ZOMBIE
