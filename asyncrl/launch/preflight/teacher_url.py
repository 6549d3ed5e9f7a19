"""This module asks a teacher's server about itself. The model that it names is never fetched."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.models.source import ModelSource
from asyncrl.role import TeacherFacts
from asyncrl.rollout.teacher.protocol import TeacherApi
from asyncrl.tasks.rewards.endpoint import RequestFailed, open_session

IDS_AT_ONCE = 8192
CONNECT_S = 20
UNKNOWN_CONTEXT = sys.maxsize
BAD_REPLIES = (RequestFailed, ValueError, LookupError, TypeError, AttributeError)


def examine_server(
    config: Config, url: str, policy: ModelSource, must_answer: bool
) -> tuple[TeacherFacts, list[str]]:
    """Return the facts and warnings, or raise `ConfigError` if the server cannot be a teacher."""
    timeout_s = config.teacher.timeout_s
    size = max(policy.tokenizer.get_vocab().values()) + 1
    try:
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already has an event loop.
            examining = _examine(url, policy.tokenizer, size, timeout_s)
            context, warnings = thread.submit(asyncio.run, examining).result()
    except (RequestFailed, TimeoutError) as failure:
        reason = str(failure) or f"It gave no result within teacher.timeout_s={timeout_s:g}."
        if must_answer:
            raise ConfigError(f"it cannot score tokens. {reason}") from None
        context, warnings = UNKNOWN_CONTEXT, [f"it is not checked. {reason}"]
    return TeacherFacts(size, context), warnings


async def _examine(url: str, tokenizer: Any, size: int, timeout_s: float) -> tuple[int, list[str]]:
    async with open_session(min(CONNECT_S, timeout_s)) as session, asyncio.timeout(timeout_s):
        api, context, warnings = TeacherApi(url, session), UNKNOWN_CONTEXT, []
        await api.logprobs([0, 1], [2, 3])
        try:
            await _compare_vocabulary(api, tokenizer, size)
        except ConfigError:  # This is a kind of `ValueError`.
            raise
        except BAD_REPLIES as failure:
            if "out of vocabulary" in str(failure):
                raise ConfigError("it has a smaller vocabulary than model.path.") from None
            warnings.append(
                "its vocabulary is not checked, because its /detokenize does not answer, as with "
                "--skip-tokenizer-init. Make sure that it has the vocabulary of model.path."
            )
        try:
            context = int(json.loads(await api.call("/server_info"))["max_req_input_len"]) - 1
        except BAD_REPLIES:
            warnings.append("its context is not checked, because its /server_info does not say.")
        return context, warnings


async def _compare_vocabulary(api: TeacherApi, tokenizer: Any, size: int) -> None:
    """Compare the text of each id. Tokenizers' versions differ in the white space around one."""
    for first in range(0, size, IDS_AT_ONCE):
        ids = [[token] for token in range(first, min(first + IDS_AT_ONCE, size))]
        reply = await api.call("/detokenize", {"tokens": ids, "skip_special_tokens": False})
        for (token,), theirs in zip(ids, json.loads(reply)["text"], strict=True):
            ours = tokenizer.decode([token], skip_special_tokens=False)
            if theirs.strip() != ours.strip():
                raise ConfigError(
                    f"it has another vocabulary than model.path. For example, the id {token} is "
                    f"{theirs[:100]!r} in the teacher, and {ours!r} in the policy."
                )
