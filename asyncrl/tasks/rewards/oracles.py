"""These rewards ask someone else: a local reward model, an HTTP service, or an LLM judge."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from asyncrl.tasks.rewards.comparisons import Matchup
from asyncrl.tasks.rewards.response import Response
from asyncrl.tasks.rewards.terms import is_url

Judged = TypeVar("Judged", Response, Matchup)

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


@dataclass(frozen=True)
class RemoteOracle:
    """A remote oracle says what to post for a response or a matchup, and how to read the reply."""

    url: str
    write: Callable[[Any], bytes]
    read: Callable[[bytes, Any], Any]  # gets the reply, and what `write` got
    key: str | None = field(repr=False)
    content_type: str = "application/json"

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if not (is_url(self.url) and parts.hostname and parts.port != 0):
            raise ValueError("url must start with http:// or https://, and name a host")
        parts.hostname.encode("idna")  # raises for a name that cannot be looked up
        if self.key is not None and parts.username is not None:
            raise ValueError("a url with a user's name cannot also have api_key_env")

    @property
    def headers(self) -> dict[str, str]:
        authorization = {} if self.key is None else {"Authorization": f"Bearer {self.key}"}
        return {"Content-Type": self.content_type} | authorization


def service(
    url: str, api_key_env: str | None = None, also_send: Sequence[str] = ()
) -> RemoteOracle:
    """Return a reward that posts each response to a URL: as JSON, or as OAT's services take it."""
    is_oat = url.rstrip("/").endswith("/get_feedback")
    if not set(also_send) <= {"tokens", "episode"}:
        raise ValueError(f"also_send is a list of tokens, episode or both, not {also_send}")
    if also_send and is_oat:
        raise ValueError("OAT's format has no room for also_send")

    def write(response: Response) -> bytes:
        asked = {key: response.reference[key] for key in ("prompt", "answer", "row")}
        asked |= {name: getattr(response, name) for name in also_send}
        return json.dumps(asked | {"response": response.text}).encode()

    def write_for_oat(response: Response) -> bytes:
        batch = {"batch_prompt": [response.question], "batch_response": [response.text]}
        return msgspec.msgpack.encode(batch)

    def read_from_oat(reply: bytes, _: Response) -> Any:
        return msgspec.msgpack.decode(reply)["batch_score"]

    key = _key_in(api_key_env)
    if is_oat:
        return RemoteOracle(url, write_for_oat, read_from_oat, key, "application/msgpack")
    return RemoteOracle(url, write, lambda reply, _: json.loads(reply), key)


def judge(
    url: str,
    model: str = "default",
    prompt: str = JUDGE_PROMPT,
    pattern: str | None = None,
    api_key_env: str | None = None,
    request: dict[str, Any] | None = None,
) -> RemoteOracle:
    """Return a reward that asks a language model to grade each response.

    `url` is the base of an OpenAI-compatible API. `pattern` finds yes, no or a number in the reply.
    """
    own_pattern = pattern and re.compile(pattern)

    def variables_of(response: Response) -> dict[str, Any]:
        own = {"question": response.question, "answer": response.answer, "response": response.text}
        return response.reference["row"] | own

    def verdict_in(said: str, was_cut: bool, _: Response) -> float | None:
        if own_pattern:
            patterns = [] if was_cut else [own_pattern]
        else:
            patterns = [OPENS_WITH] if was_cut else [IN_CAPITALS, OPENS_WITH, ENDS_WITH]
        for candidate in patterns:
            if matches := list(candidate.finditer(said)):
                verdict = matches[-1][1 if candidate.groups else 0].lower()
                return float({"yes": "1", "no": "0"}.get(verdict, verdict))
        return None

    return chat_oracle(url, model, prompt, api_key_env, request, variables_of, verdict_in)


def chat_oracle(
    url: str,
    model: str,
    prompt: str,
    api_key_env: str | None,
    request: dict[str, Any] | None,
    variables_of: Callable[[Judged], dict[str, Any]],
    verdict_in: Callable[[str, bool, Judged], float | None],
) -> RemoteOracle:
    """Return an oracle that sends the template `prompt` to an OpenAI-compatible API.

    `verdict_in` gets the reply without its thinking, whether it was cut off, and what was judged.
    """
    endpoint = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    template = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(prompt)
    options = {"model": model, "temperature": 0, "max_tokens": 512} | (request or {})

    def write(judged: Judged) -> bytes:
        message = {"role": "user", "content": template.render(variables_of(judged))}
        return json.dumps(options | {"messages": [message]}).encode()

    def read(reply: bytes, judged: Judged) -> float:
        choice = json.loads(reply)["choices"][0]
        said = (choice["message"]["content"] or "").rpartition("</think>")[2]
        was_cut = choice.get("finish_reason") == "length"
        if (verdict := verdict_in(said, was_cut, judged)) is None:
            within = " within request.max_tokens" if was_cut else ""
            raise ValueError(f"The judge gave no verdict{within}. It said: {said[-500:]!r}")
        return verdict

    return RemoteOracle(endpoint, write, read, _key_in(api_key_env))


def _key_in(variable: str | None) -> str | None:
    """Return the API key. It comes from the environment, so that no `config.yaml` holds it."""
    if variable is None:
        return None
    if variable not in os.environ:
        raise ValueError(f"api_key_env names {variable}, which is not set")
    if not (key := os.environ[variable].strip()).isprintable():
        raise ValueError(f"api_key_env names {variable}, which holds a control character")
    return key
