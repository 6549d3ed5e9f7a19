"""These rewards ask a model or a service. The judge meets a real server in test_examples.py."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from asyncrl import ConfigError
from asyncrl.tasks.rewards.load import check_reward, load_reward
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


def test_a_service(url, monkeypatch):
    settings = settings_of(f"reward.fn={url}/score", "reward.args.api_key_env=SERVICE_KEY")
    with pytest.raises(ConfigError, match="SERVICE_KEY, which is not set"):
        check_reward(settings)
    monkeypatch.setenv("SERVICE_KEY", "open sesame")
    assert load_reward(settings)(RESPONSE) == Score(2.0, {"acc": 1.0})
    assert load_reward(settings_of(f"reward.fn={url}/get_feedback"))(RESPONSE).reward == 6


@pytest.mark.parametrize(("path", "status"), [("down", 503), ("moved", 302)])
def test_a_service_that_does_not_answer_gives_no_score(url, path, status):
    with pytest.raises(OSError, match=f"answered {status}"):
        load_reward(settings_of(f"reward.fn={url}/{path}"))(RESPONSE)


def test_the_judge_gives_a_verdict_or_an_error(url):
    echo = [f"reward.args.url={url}/v1", "reward.args.prompt='{{ response }}'"]
    judge = load_reward(settings_of("reward.fn=judge", *echo))
    assert judge(Response("No... well, YES.", REFERENCE)).reward == 1
    assert judge(Response("no {{ 1 / 0 }}", REFERENCE)).reward == 0
    assert judge(Response("Yes. It has no errors.", REFERENCE)).reward == 1
    with pytest.raises(ValueError, match="no verdict"):
        judge(Response("<think>yes</think> Nobody knows", REFERENCE))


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
