"""These rewards ask a model or a service. The judge meets a real server in test_examples.py."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from asyncrl import ConfigError
from asyncrl.tasks.rewards.load import check_reward, load_reward, reward_pool
from asyncrl.tasks.rewards.response import Response, Score
from tests.test_rewards import REFERENCE, RESPONSE, settings_of


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, reply = 200, b""
        if self.path == "/score" and self.headers["Authorization"] == "Bearer open sesame":
            asked = json.loads(body)
            right = asked["response"] == asked["answer"]
            reply = json.dumps({"score": right * asked["row"]["level"], "acc": right}).encode()
        elif self.path == "/get_feedback":
            lengths = [len(prompt) for prompt in msgspec.msgpack.decode(body)["batch_prompt"]]
            reply = msgspec.msgpack.encode({"batch_score": lengths})
        elif self.path == "/v1/chat/completions":  # says what it is told
            reply = json.dumps({"choices": [{"message": json.loads(body)["messages"][0]}]}).encode()
        else:
            status = 302 if self.path == "/moved" else 503
        self.send_response(status)
        self.send_header("Location", "/score")
        self.end_headers()
        self.wfile.write(reply)


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def ask(settings, response=RESPONSE):
    with closing(reward_pool(settings, start_s=120)) as scorer:
        return scorer.submit(response).result(120)


def test_a_service(url, monkeypatch):
    settings = settings_of(f"reward.fn={url}/score", "reward.args.api_key_env=SERVICE_KEY")
    with pytest.raises(ConfigError, match="SERVICE_KEY, which is not set"):
        check_reward(settings)
    monkeypatch.setenv("SERVICE_KEY", "open sesame")
    assert ask(settings).value == Score(2.0, {"acc": 1.0})
    assert ask(settings_of(f"reward.fn={url}/get_feedback")).value.reward == 6


@pytest.mark.parametrize(("path", "status"), [("down", 503), ("moved", 302)])
def test_a_service_that_does_not_answer_gives_no_score(url, path, status):
    outcome = ask(settings_of(f"reward.fn={url}/{path}", "reward.retries=0"))
    assert (outcome.value, f"answered {status}" in outcome.error) == (None, True)


@pytest.mark.parametrize(
    "bad", ["http://:80", "http://127.0.0.1:port/", "http://[::1/", "127.0.0.1"]
)
def test_a_bad_url_is_refused_before_any_request(bad):
    with pytest.raises(ConfigError, match=r"reward\.args of judge"):
        check_reward(settings_of("reward.fn=judge", f"reward.args.url='{bad}'"))


def test_the_judge_gives_a_verdict_or_an_error(url):
    echo = [f"reward.args.url={url}/v1", "reward.args.prompt='{{ response }}'"]
    judge = settings_of("reward.fn=judge", "reward.retries=0", *echo)
    assert ask(judge, Response("No... well, YES.", REFERENCE)).value.reward == 1
    assert ask(judge, Response("no {{ 1 / 0 }}", REFERENCE)).value.reward == 0
    assert ask(judge, Response("Yes. It has no errors.", REFERENCE)).value.reward == 1
    assert "no verdict" in ask(judge, Response("<think>yes</think> Nobody knows", REFERENCE)).error


def test_a_reward_model(task, task_folder, tmp_path):
    policy = task_folder / "model"
    with pytest.raises(ConfigError, match="not a sequence classifier"):
        check_reward(settings_of("reward.fn=model", f"reward.args.path={policy}"))
    model = AutoModelForSequenceClassification.from_pretrained(policy, num_labels=1).eval()
    tokenizer = AutoTokenizer.from_pretrained(policy)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    reward = load_reward(settings_of("reward.fn=model", f"reward.args.path={tmp_path}"))
    inputs = tokenizer("<user> w1 <pad> <user> w2 w3 <pad> <bot>", return_tensors="pt")
    expected = model(inputs["input_ids"]).logits.item()
    assert reward(Response("w2 w3", REFERENCE | {"prompt": "w1"})).reward == pytest.approx(expected)
