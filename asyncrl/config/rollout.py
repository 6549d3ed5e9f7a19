"""These settings describe the replicas, and how new weights reach them."""

from typing import Literal

from pydantic import (
    JsonValue,
)

from asyncrl.config.learner import Dtype
from asyncrl.config.section import Section, setting


class RolloutSettings(Section):
    engine: Literal["embedded", "sglang"] = setting(
        "embedded",
        "choice",
        "The inference engine samples the responses. `embedded` runs a transformers model on a "
        "CPU or one GPU, and `sglang` starts an SGLang server for each replica.",
    )
    replicas: int = setting(
        1,
        "replicas",
        "This many copies of the model sample in parallel, each in an engine of its own.",
        ge=1,
    )
    tensor_parallel: int = setting(
        1,
        "ranks",
        "Each replica splits its model over this many GPUs. A value above 1 needs "
        "`rollout.engine=sglang`.",
        ge=1,
    )
    dtype: Dtype = setting(
        "auto",
        "choice",
        "The engines compute in this precision. `auto` means bfloat16 on a GPU and float32 on a "
        "CPU.",
    )
    max_new_tokens: int = setting(
        512,
        "tokens",
        "A response is cut off at this many tokens. In an episode, the limit covers all turns and "
        "observations together.",
        ge=1,
    )
    temperature: float = setting(
        1.0,
        "number",
        "Training responses are sampled at this temperature, and the learner computes its "
        "log-probabilities at the same one. Training has no top-p or top-k, because they would "
        "bias the importance ratio.",
        ge=0.01,
    )
    max_running: int = setting(
        64, "responses", "Each replica samples at most this many responses at once.", ge=1
    )
    chunk_tokens: int = setting(
        64,
        "tokens",
        "A replica sends an unfinished response to the queue in chunks of this many tokens. If "
        "the replica dies, each of its responses loses about one chunk at most.",
        ge=1,
    )
    sglang_python: str | None = setting(
        None,
        "path",
        "The SGLang servers run under this Python interpreter. If unset, they use "
        "`$ASYNCRL_SGLANG_PYTHON`, or else the interpreter that runs asyncrl.",
    )
    sglang_args: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These options are passed to each SGLang server, such as `mem_fraction_static: 0.8`. "
        "Options that asyncrl sets itself, or that would make the engine differ from the learner, "
        "are refused.",
    )


class WeightsSettings(Section):
    dtype: Dtype = setting(
        "auto",
        "choice",
        "The learner sends weights to the replicas in this precision. `auto` means "
        "`rollout.dtype`.",
    )
    transport: Literal["staged", "collective"] = setting(
        "staged",
        "choice",
        "The transport carries new weights to the replicas. With `staged`, a replica fetches them "
        "into shared memory in the background, as a delta where that is smaller, and pauses only "
        "to load them. With `collective`, the learner broadcasts them straight into SGLang, which "
        "pauses for the whole transfer.",
    )
    cache: Literal["recompute", "keep"] = setting(
        "recompute",
        "choice",
        "When a replica loads new weights, `recompute` prefills its unfinished responses again. "
        "`keep` continues them from the KV cache of the older weights, which is faster but adds "
        "to the mismatch between engine and learner.",
    )
    alarm_gap: float = setting(
        0.1,
        "nats",
        "The run prints an alarm, and trains on, if the engine's and the learner's "
        "log-probabilities of a step's on-policy tokens (lag 0) differ by more than this on "
        "average.",
        gt=0,
    )
