"""This module estimates what each piece of work takes, from a model's shape and a GPU's."""

from typing import Annotated, Final, NamedTuple

from msgspec import Meta, Struct

from asyncrl.commands.plan.host import delivery_s, http_token_s
from asyncrl.commands.plan.passes import passes_of
from asyncrl.config import Config
from asyncrl.config.schema import LearnerSettings
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import (
    Architecture,
    cache_bytes_per_token,
    state_bytes_per_sequence,
    weight_bytes,
)
from asyncrl.models.flops import flops_of

Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class Costs(Struct, frozen=True, forbid_unknown_fields=True):
    """Costs are the seconds that each piece of work takes, whether measured or estimated."""

    # These three costs are a replica's. A decode step takes the first, plus the second for each
    # response in the batch, plus the third for each token that those responses have so far.
    decode_step_s: Seconds
    decode_token_s: Seconds
    context_token_s: Seconds
    # These costs are those of one data-parallel copy of the learner.
    train_token_s: Seconds
    train_pair_s: Seconds = 0.0  # for a pair of tokens in attention
    train_round_s: Seconds = 0.0
    # With whitening or M2PO, the policy's passes wait until the step is full, and cost these.
    closing_token_s: Seconds = 0.0
    closing_pair_s: Seconds = 0.0
    update_s: Seconds = 0.0
    publish_s: Seconds = 0.0
    # The remaining figures are a replica's.
    prefill_token_s: Seconds = 0.0
    cache_tokens: Annotated[int, Meta(ge=1)] | None = None
    # With linear attention, each running response also takes the cache of so many tokens.
    state_tokens: Annotated[float, Meta(ge=0)] = 0.0
    score_s: Seconds = 0.0
    load_s: Seconds = 0.0
    fetch_s: Seconds = 0.0

    def __post_init__(self) -> None:
        if not self.decode_step_s + self.decode_token_s:
            raise ValueError("decode_step_s or decode_token_s must be above 0")


class Gpu(NamedTuple):
    """A GPU is described by its FLOPs a second, its bytes of memory, and its bytes a second."""

    flops: float  # dense bfloat16
    memory: float
    bandwidth: float


# These figures come from the makers' data sheets.
GPUS = {
    "a100": Gpu(312e12, 80e9, 2.0e12),
    "h20": Gpu(148e12, 96e9, 4.0e12),
    "h100": Gpu(989e12, 80e9, 3.35e12),
    "h200": Gpu(989e12, 141e9, 4.8e12),
    "b200": Gpu(2250e12, 180e9, 8.0e12),
}
# These figures are round guesses. None of them has been measured on a GPU.
SHARE_OF_FLOPS = 0.4
SHARE_OF_FLOPS_WITH_EXPERTS = 0.2
SHARE_OF_BANDWIDTH = 0.7
SHARE_OF_MEMORY = 0.85
LAYER_LATENCY_S = 60e-6
SCHEDULER_TOKEN_S = 20e-6  # the time that SGLang's scheduler takes for each token
COPY_BYTES_PER_S = 5e9  # between a GPU and its host
DTYPE: Final = "bfloat16"


def estimate_costs(config: Config, model: Architecture, gpu: Gpu) -> Costs:
    """Estimate the costs of the configured layout on that GPU, without running anything."""
    needed = flops_of(model)
    token_flops = needed.layers + needed.head
    weights = weight_bytes(model, DTYPE)
    flops = gpu.flops * (SHARE_OF_FLOPS_WITH_EXPERTS if model.experts else SHARE_OF_FLOPS)
    bandwidth = gpu.bandwidth * SHARE_OF_BANDWIDTH

    ranks = config.rollout.tensor_parallel
    token_cache = max(cache_bytes_per_token(model, DTYPE, ranks), 1)  # all layers may be linear
    state = state_bytes_per_sequence(model, DTYPE, ranks)
    spare_memory = gpu.memory * SHARE_OF_MEMORY - weights / ranks
    if spare_memory < token_cache * config.rollout.max_new_tokens + state:
        raise ConfigError(
            f"At rollout.tensor_parallel={ranks}, that GPU cannot hold the model and one response."
        )

    learner = config.learner
    copy_ranks = learner.ranks // learner.data_parallel
    passes = passes_of(config)
    arrival_flops = passes.on_arrival * token_flops + passes.critic * needed.layers
    pair_s = needed.pair / copy_ranks / (gpu.flops * SHARE_OF_FLOPS)
    models = 2 if passes.critic else 1
    senders = learner.pipeline_parallel * learner.expert_parallel
    is_collective = config.weights.transport == "collective"
    # A decode step reads a response's state with its context, and also writes the state back.
    decoding_s = token_flops / ranks / flops + state / bandwidth + SCHEDULER_TOKEN_S
    return Costs(
        decode_step_s=weights / ranks / bandwidth + model.layers * LAYER_LATENCY_S,
        decode_token_s=max(decoding_s, http_token_s(config)),
        context_token_s=token_cache / bandwidth,
        train_token_s=arrival_flops / copy_ranks / flops,
        train_pair_s=(passes.on_arrival + passes.critic) * pair_s,
        closing_token_s=passes.when_full * token_flops / copy_ranks / flops,
        closing_pair_s=passes.when_full * pair_s,
        update_s=models * weights / max(copy_ranks, senders) / COPY_BYTES_PER_S,
        publish_s=weights / (senders if is_collective else learner.ranks) / COPY_BYTES_PER_S,
        prefill_token_s=token_flops / ranks / flops,
        cache_tokens=int(spare_memory / token_cache),
        state_tokens=state / token_cache,
        load_s=weights / (1 if is_collective else ranks) / COPY_BYTES_PER_S,
        fetch_s=0.0 if is_collective else delivery_s(config, weights),
    )


def pipeline_factor(settings: LearnerSettings, copies: int, tokens: float) -> float:
    """Return how much longer a round takes because the pipeline fills and drains."""
    micro_batches = max(1.0, tokens / copies / settings.micro_batch_tokens)
    return 1 + (settings.pipeline_parallel - 1) / micro_batches
