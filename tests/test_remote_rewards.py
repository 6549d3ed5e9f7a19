"""These tests score through a service on this machine that is busy, away, slow or wrong."""

import asyncio
import json
import threading
import time
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import psutil
import pytest

from asyncrl.tasks.rewards.load import reward_pool
from asyncrl.tasks.rewards.response import Response, Score
from tests.test_rewards import REFERENCE, reward_in, settings_of

WAIT_S = 60
FINE = (200, {}, b"1")
RESET, CUT_OFF = (None, {}, b""), (200, {"Content-Length": "100"}, b"1")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(asked.get("response"))
        self.server.last_request = self
        status, headers, body = self.server.reply(asked.get("response"))
        if status is not None:
            with suppress(ConnectionError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`reply` gives the status, headers and body for a response's text."""

    request_queue_size = 256

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.released, self.reply = [], threading.Event(), lambda _: FINE
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def play(self, *replies, then=FINE):
        remaining = iter(replies)
        self.reply = lambda _: next(remaining, then)

    def hang_on(self, text):
        self.reply = lambda asked: (asked == text and self.released.wait(WAIT_S), FINE)[1]

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def server():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def said():
    return []


@pytest.fixture
def open_scorer(server, said, monkeypatch):
    """Opens scorers whose pauses are short."""
    monkeypatch.setattr("asyncrl.tasks.rewards.service.FIRST_PAUSE_S", 0.005)
    monkeypatch.setattr("asyncrl.tasks.rewards.service.LONGEST_PAUSE_S", 0.02)
    with ExitStack() as stack:

        def open_scorer(*overrides, fn=server.url, notes=None):
            settings = settings_of(f"reward.fn={fn}", *overrides)
            return stack.enter_context(closing(reward_pool(settings, 120, notes, said.append)))

        yield open_scorer


def submit(scorer, text="fine", group=None):
    return scorer.submit(Response(text, REFERENCE), group)


def ask(scorer, text="fine"):
    return submit(scorer, text).result(WAIT_S)


def until(condition):
    deadline = time.monotonic() + WAIT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
def test_a_host_that_takes_no_connection_is_waited_for(server, open_scorer, monkeypatch):
    connect, attempts = aiohttp.connector.aiohappyeyeballs.start_connection, []

    async def silent_once(*arguments, **options):
        attempts.append(None)
        await asyncio.sleep(WAIT_S if len(attempts) == 2 else 0)
        return await connect(*arguments, **options)

    monkeypatch.setattr("aiohttp.connector.aiohappyeyeballs.start_connection", silent_once)
    scorer = open_scorer("reward.timeout_s=2", "reward.retries=0")
    assert [ask(scorer).error for _ in range(2)] == [None, None]
    assert len(attempts) >= 3


@pytest.mark.slow
def test_a_judge_that_answers_429_for_five_seconds_costs_no_group(server):
    times = []

    def reply(_):
        times.append(time.monotonic())
        if times[-1] < times[0] + 5:
            return 429, {"Retry-After": "5"}, b"Slow down."
        return 200, {}, json.dumps({"choices": [{"message": {"content": "YES"}}]}).encode()

    server.reply = reply
    judge = ["reward.fn=judge", f"reward.args.url={server.url}", "reward.max_workers=1"]
    with closing(reward_pool(settings_of(*judge, "reward.timeout_s=4"), start_s=120)) as scorer:
        futures = [submit(scorer, group=group) for group in range(4)]
        outcomes = [future.result(WAIT_S) for future in futures]
    assert [outcome.error for outcome in outcomes] == [None] * 4
    assert [outcome.retries for outcome in outcomes] == [1, 0, 0, 0]  # the others held back


def test_what_may_pass_is_waited_out_and_uses_no_retry(server, open_scorer, said):
    troubles = [(status, {"Retry-After": "soon"}, b"") for status in (429, 408, 500, 502, 503)]
    server.play(*troubles, RESET, CUT_OFF)
    outcome = ask(open_scorer("reward.retries=0"))
    assert (outcome.value, outcome.retries, said) == (Score(1.0), 7, [])


def test_a_service_that_restarts_is_waited_for_and_the_user_is_told(
    server, open_scorer, said, monkeypatch
):
    monkeypatch.setattr("asyncrl.tasks.rewards.outages.FIRST_TOLD_S", 0.05)
    scorer = open_scorer("reward.retries=0")
    ask(scorer)
    server.close()
    futures = [submit(scorer) for _ in range(20)]
    until(lambda: said)
    with closing(Server(server.server_port)):
        assert [future.result(WAIT_S).error for future in futures] == [None] * 20
    begins, ends = said
    assert ("Cannot reach" in begins, "answers again" in ends) == (True, True)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((400, {}, b"Too long"), "answered 400: 'Too long'"),
        ((200, {}, b"<html>"), "JSONDecodeError"),
        ((200, {}, b'"\\ud800"'), "not a number"),
        ((200, {}, b" " * 2**24 + b"1"), "more than 16,777,216 bytes"),
    ],
    ids=["400", "no JSON", "no number", "too long"],
)
def test_other_errors_use_the_retries(server, open_scorer, reply, message):
    server.play(FINE, then=reply)
    scorer = open_scorer()
    ask(scorer)
    outcome = ask(scorer)
    assert (message in outcome.error, outcome.retries, len(server.asked)) == (True, 1, 3)


def test_a_request_that_overruns_uses_the_retries(server, open_scorer):
    server.hang_on("hang")
    outcome = ask(open_scorer("reward.timeout_s=0.05"), "hang")
    assert ("reward.timeout_s=0.05" in outcome.error, outcome.retries) == (True, 1)


def test_only_a_service_that_some_replica_has_heard_from_is_waited_for(
    server, open_scorer, tmp_path
):
    server.play(then=(503, {}, b""))
    early = open_scorer("reward.retries=2", notes=tmp_path)
    outcome = ask(early)
    assert ("never answered" in outcome.error, outcome.retries) == (True, 2)

    server.play((503, {"Retry-After": "0"}, b""))
    assert ask(open_scorer("reward.retries=0", notes=tmp_path)).error is None
    for scorer in (early, open_scorer(notes=tmp_path)):
        server.play(*[RESET] * 4)
        assert ask(scorer).error is None


def test_after_too_long_an_outage_calls_fail_at_once_until_a_success(server, open_scorer, said):
    scorer = open_scorer("reward.outage_s=0.5")
    server.play(then=(429, {"Retry-After": "86400"}, b""))
    assert "reward.outage_s=0.5" in ask(scorer).error
    server.asked.clear()
    assert (ask(scorer).retries, len(server.asked)) == (1, 2)
    server.play(FINE, RESET, RESET)
    assert [ask(scorer).error, ask(scorer).error] == [None, None]


@pytest.mark.slow
def test_a_request_that_always_fails_ends_and_is_no_outage(server, open_scorer):
    server.reply = lambda text: (500, {}, b"") if text == "poison" else FINE
    scorer = open_scorer("reward.outage_s=1", "reward.max_requests=1", "reward.retries=0")
    ask(scorer)
    poison = submit(scorer, "poison")
    assert ask(scorer).error is None
    assert "answered 500" in poison.result(WAIT_S).error
    time.sleep(0.2)  # by now, more than outage_s has passed since the last success
    server.play(RESET)
    assert ask(scorer).error is None


def test_a_flaky_service_causes_no_flood_of_messages(said):
    from asyncrl.tasks.rewards.endpoint import Unavailable
    from asyncrl.tasks.rewards.outages import Outages

    outages = Outages("judge", 600, None, said.append)
    for now in range(0, 6000, 30):
        outages.succeeded(now)
        assert outages.patience_s(Unavailable("Busy.", 429, 20), 0, now, 0, now) == 600
    assert len(said) == 6
    for now in range(6000, 7000, 10):
        outages.patience_s(Unavailable("Away."), now, now, 0, now)
    assert ["Away." in said[6], "still fails" in said[7], len(said)] == [True, True, 8]


def test_retry_after_is_seconds_or_a_date():
    from asyncrl.tasks.rewards.endpoint import seconds_to_wait

    assert [seconds_to_wait(text) for text in ("5", "0.5", formatdate(0))] == [5, 0.5, 0]
    assert 3000 < seconds_to_wait(formatdate(time.time() + 3600, usegmt=True)) <= 3600
    for bad in ("", "soon", "-1", "nan", "inf", "Mon, 99 Jan 2026 00:00:00 GMT"):
        assert seconds_to_wait(bad) is None


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        ([], 64),
        (["reward.max_workers=3"], 3),
        (["reward.max_workers=3", "reward.max_requests=5"], 5),
    ],
)
def test_requests_are_concurrent_up_to_a_limit_and_need_no_process(
    server, open_scorer, overrides, limit
):
    server.hang_on("hang")
    children = set(psutil.Process().children())
    scorer = open_scorer(*overrides)
    futures = [submit(scorer, "hang") for _ in range(limit + 5)]
    until(lambda: len(server.asked) >= limit)
    wait(futures, 0.05)
    assert (len(server.asked), set(psutil.Process().children()) - children) == (limit, set())
    server.released.set()
    assert {future.result(WAIT_S).error for future in futures} == {None}


def test_a_slow_group_holds_up_no_other_and_cancelling_frees_its_slots(server, open_scorer):
    server.hang_on("hang")
    scorer = open_scorer("reward.max_requests=2", "reward.timeout_s=600")
    slow = [submit(scorer, "hang", group=0) for _ in range(8)]
    assert ask(scorer).error is None
    slow.append(submit(scorer, "hang", group=1))
    until(lambda: server.asked.count("hang") == 2)
    assert all(future.cancel() for future in reversed(slow))
    assert (ask(scorer).error, server.asked.count("hang")) == (None, 2)


def test_a_group_that_has_failed_is_not_scored_further(server, open_scorer):
    server.reply = lambda text: (server.released.wait(WAIT_S), (400, {}, b""))[1]
    scorer = open_scorer("reward.max_requests=1", "reward.retries=0")
    futures = [submit(scorer, group=0) for _ in range(20)]
    server.released.set()
    assert all("answered 400" in future.result(WAIT_S).error for future in futures)
    assert len(server.asked) <= 2


@pytest.mark.slow
def test_local_and_remote_terms_are_summed(server, open_scorer, tmp_path):
    local = reward_in(tmp_path, "def score(solution_str): return 3 / len(solution_str)")
    server.play((429, {}, b""), then=(200, {}, b'{"score": 2, "acc": 1}'))
    scorer = open_scorer(fn=f"[exact, {{fn: '{server.url}', weight: 0.25}}, '{local}']")
    outcome = ask(scorer, "3")
    parts = {"exact": 1.0, "service": 2.0, "service/acc": 1.0, "score": 3.0}
    assert (outcome.value, outcome.retries) == (Score(4.5, parts), 1)
    server.hang_on("")
    assert "ZeroDivisionError" in ask(scorer, "").error


@pytest.mark.parametrize("error", [KeyError("bug"), SystemExit(0), asyncio.CancelledError()])
def test_a_broken_task_fails_every_call_at_once(server, open_scorer, monkeypatch, error):
    server.hang_on("hang")
    scorer = open_scorer()
    hung = submit(scorer, "hang")
    until(lambda: server.asked)

    def fail(*_):
        raise error

    monkeypatch.setattr("asyncrl.tasks.rewards.outages.Outages.succeeded", fail)
    assert isinstance(submit(scorer).exception(WAIT_S), Exception)
    assert isinstance(hung.exception(WAIT_S), Exception)
    assert isinstance(submit(scorer).exception(0), Exception)


def test_closing_cancels_open_calls_and_ends_the_thread(server, open_scorer):
    server.hang_on("hang")
    scorer = open_scorer()
    hung = submit(scorer, "hang")
    until(lambda: server.asked)
    scorer.close()
    assert hung.cancelled()
    until(lambda: "rewards" not in [thread.name for thread in threading.enumerate()])


def test_no_text_shows_a_key(server, open_scorer, said, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "open-sesame")
    monkeypatch.setattr("asyncrl.tasks.rewards.outages.FIRST_TOLD_S", 0)
    echo = b"open-sesame and shut-sesame are wrong"
    server.play((429, {}, echo), then=(401, {}, echo))
    scorer = open_scorer("reward.args.api_key_env=SERVICE_KEY", fn=f"{server.url}?k=shut-sesame")
    for text in (ask(scorer).error, said[0]):
        assert ("are wrong" in text, "sesame" in text) == (True, False)


def test_a_proxy_is_used_and_netrc_is_not(server, open_scorer, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with closing(Server()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        for no_proxy, reached in [("", proxy), ("127.0.0.1", server)]:
            monkeypatch.setenv("no_proxy", no_proxy)
            assert (ask(open_scorer()).error, len(reached.asked)) == (None, 1)
            assert "authorization" not in str(reached.last_request.headers).lower()
