"""These rewards ask someone else: a local reward model, an HTTP service, or an LLM judge."""

import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from asyncrl.tasks.rewards.response import Response

Oracle = Callable[[Response], Any]

MAX_REPLY_BYTES = 2**24
# A "no" in the middle of a sentence is no verdict.
IN_CAPITALS = re.compile(r"\b(YES|NO)\b")
OPENS_WITH = re.compile(r"\A\W*(yes|no)\b", re.IGNORECASE)
ENDS_WITH = re.compile(r"\b(yes|no)\W*\Z", re.IGNORECASE)
JUDGE_PROMPT = """\
Grade the response to the question.

Question: {{ question }}
{% if answer is not none %}Correct answer: {{ answer }}
{% endif %}Response: {{ response }}

Is the response correct? Reply with YES or NO."""


class RewardModel:
    """A reward model is a sequence classifier with one output, or with a `label` to score."""

    def __init__(self, path: str, device: str = "cpu", label: int | None = None) -> None:
        from transformers import AutoConfig

        self._path, self._device, self._label = os.path.expanduser(path), device, label
        if not os.path.isdir(self._path):
            from huggingface_hub import snapshot_download

            files = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]
            self._path = snapshot_download(path, allow_patterns=files)
        config = AutoConfig.from_pretrained(self._path, trust_remote_code=False)
        if not any("SequenceClassification" in name for name in config.architectures or []):
            raise ValueError(f"{path} is not a sequence classifier")
        if (label is None and config.num_labels != 1) or (label or 0) >= config.num_labels:
            raise ValueError(f"{path} has {config.num_labels} outputs; set label to one of them")

    def load(self) -> None:
        """Load the weights. Only a worker does this, before any call's timeout starts."""
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(self._path)
        model = AutoModelForSequenceClassification.from_pretrained(self._path)
        self._model = model.to(self._device).eval().requires_grad_(False)

    def __call__(self, response: Response) -> float:
        if self._tokenizer.chat_template:
            chat = [*response.chat, {"role": "assistant", "content": response.text}]
            inputs = self._tokenizer.apply_chat_template(chat, return_tensors="pt")
        else:
            pair = (response.question, response.text)
            inputs = self._tokenizer(*pair, truncation=True, return_tensors="pt")
        logits = self._model(**inputs.to(self._device)).logits[0].float()
        return float(logits[0] if self._label is None else logits.softmax(0)[self._label])


def service(url: str, api_key_env: str | None = None) -> Oracle:
    """Return a reward that posts each response to a URL: as JSON, or as OAT's services take it."""
    headers = _authorization(api_key_env)

    def ask(response: Response) -> Any:
        asked = {key: response.reference[key] for key in ("prompt", "answer", "row")}
        return _post_json(url, asked | {"response": response.text}, headers)

    def ask_as_oat(response: Response) -> Any:
        batch = {"batch_prompt": [response.question], "batch_response": [response.text]}
        body = msgspec.msgpack.encode(batch)
        reply = _post(url, body, headers | {"Content-Type": "application/msgpack"})
        return msgspec.msgpack.decode(reply)["batch_score"]

    return ask_as_oat if url.rstrip("/").endswith("/get_feedback") else ask


def judge(
    url: str,
    model: str = "default",
    prompt: str = JUDGE_PROMPT,
    pattern: str | None = None,
    api_key_env: str | None = None,
    request: dict[str, Any] | None = None,
) -> Oracle:
    """Return a reward that asks a language model to grade each response.

    `url` is the base of an OpenAI-compatible API. `pattern` finds yes, no or a number in the reply.
    """
    if not url.startswith(("http://", "https://")):
        raise ValueError("url must start with http:// or https://")
    endpoint = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    template = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(prompt)
    own_pattern, headers = pattern and re.compile(pattern), _authorization(api_key_env)
    options = {"model": model, "temperature": 0, "max_tokens": 512} | (request or {})

    def ask(response: Response) -> float:
        own = {"question": response.question, "answer": response.answer, "response": response.text}
        message = {"role": "user", "content": template.render(response.reference["row"] | own)}
        reply = _post_json(endpoint, options | {"messages": [message]}, headers)
        choice = reply["choices"][0]
        said = (choice["message"]["content"] or "").rpartition("</think>")[2]
        was_cut = choice.get("finish_reason") == "length"
        if own_pattern:
            patterns = [] if was_cut else [own_pattern]
        else:
            patterns = [OPENS_WITH] if was_cut else [IN_CAPITALS, OPENS_WITH, ENDS_WITH]
        for candidate in patterns:
            if matches := list(candidate.finditer(said)):
                verdict = matches[-1][1 if candidate.groups else 0].lower()
                return float({"yes": "1", "no": "0"}.get(verdict, verdict))
        within = " within request.max_tokens" if was_cut else ""
        raise ValueError(f"The judge gave no verdict{within}. It said: {said[-500:]!r}")

    return ask


def _authorization(variable: str | None) -> dict[str, str]:
    """Return the header with the API key.

    The key comes from the environment, so that it is never written to `config.yaml`.
    """
    if variable is None:
        return {}
    if variable not in os.environ:
        raise ValueError(f"api_key_env names {variable}, which is not set")
    return {"Authorization": f"Bearer {os.environ[variable]}"}


def _post_json(url: str, body: Any, headers: dict[str, str]) -> Any:
    headers = headers | {"Content-Type": "application/json"}
    return json.loads(_post(url, json.dumps(body).encode(), headers))


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """This handler refuses redirects, which would take the key to a host the user did not name."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _post(url: str, body: bytes, headers: dict[str, str]) -> bytes:
    # The request needs no timeout: the worker is killed at reward.timeout_s.
    request = urllib.request.Request(url, body, headers)
    try:
        with urllib.request.build_opener(_NoRedirects).open(request) as reply:
            return reply.read(MAX_REPLY_BYTES)
    except urllib.error.HTTPError as error:
        raise OSError(f"{url} answered {error.code}: {error.read(500)!r}") from None
    except urllib.error.URLError as error:
        raise OSError(f"Cannot reach {url}: {error.reason}") from None
