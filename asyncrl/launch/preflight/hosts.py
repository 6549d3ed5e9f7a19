"""This module estimates what a run needs beside GPUs: memory, /dev/shm, and disk space."""

from dataclasses import dataclass

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.launch.placement import NodeAllocation, fewest_nodes
from asyncrl.launch.preflight.memory import (
    BYTES,
    GIB,
    Memory,
    adam_bytes,
    estimate_memory,
    trained_models,
)
from asyncrl.models.architecture import Architecture, weight_bytes
from asyncrl.trajectory import TOKEN_BYTES

# Allowances for what shapes cannot tell: the libraries of one rank, and the driver, queue and Ray.
RANK_BYTES = {"cuda": 6 * GIB, "cpu": GIB}
NODE_BYTES = 2 * GIB
LEAST_SHARED_BYTES = {"cuda": GIB, "cpu": GIB // 8}  # NCCL and Ray have their own segments there
QUEUE_COPIES = 2  # while the queue reads its checkpoint
USUAL_PROMPT = 1024


@dataclass(frozen=True)
class HostNeeds:
    """These needs are in bytes, for the neediest node, since Ray may put a share on any node."""

    least_memory: int  # for weights, optimizer and a checkpoint's copy, with those in /dev/shm
    memory: int  # with the libraries, and with every response at its full length
    shared_memory: int
    checkpoint: int  # on the disk, in all


def host_needs(config: Config, model: Architecture, longest_prompt: int | None = None) -> HostNeeds:
    """Estimate the needs of a run whose `config` has its device and dtypes resolved."""
    prompt = config.data.max_prompt_tokens or longest_prompt or USUAL_PROMPT
    memory, nodes = estimate_memory(config, model, prompt), fewest_nodes(config)
    if config.run.launcher == "local":
        nodes = [[share for node in nodes for share in node]]
    least = [_tensors_of(config, memory, node) for node in nodes]
    most = [size + _rest_of(config, memory, node) for size, node in zip(least, nodes, strict=True)]
    most[0] += _of_queue(config, model, prompt)
    shared = max(_staged(config, memory, node) for node in nodes)
    shared += LEAST_SHARED_BYTES[config.run.device]
    weights = weight_bytes(model, config.learner.dtype)
    adam = 0 if config.lora.rank else weights // BYTES[config.learner.dtype] * adam_bytes(config)
    return HostNeeds(max(least), max(most), shared, trained_models(config) * (weights + adam))


def _tensors_of(config: Config, memory: Memory, shares: list[NodeAllocation]) -> int:
    learner, (ranks, samplers) = config.learner, _ranks_of(shares)
    stages = {rank * learner.pipeline_parallel // learner.ranks for rank in ranks}
    total = _staged(config, memory, shares)
    total += memory.published_weights * len(stages) // learner.pipeline_parallel
    savers = len(ranks)
    if not learner.megatron_args.get("use_distributed_optimizer"):  # one copy of the model saves
        savers = min(savers, len(stages) * max(learner.tensor_parallel, learner.expert_parallel))
    total += savers * memory.checkpoint_copy + len(ranks) * memory.offloaded_optimizer
    if config.run.device == "cpu":
        total += len(ranks) * memory.learner_state + samplers * memory.rollout_weights
    return total


def _rest_of(config: Config, memory: Memory, shares: list[NodeAllocation]) -> int:
    ranks, samplers = _ranks_of(shares)
    total = NODE_BYTES + (len(ranks) + samplers) * RANK_BYTES[config.run.device]
    if config.run.device == "cpu":
        total += len(ranks) * memory.learner_activations + samplers * memory.rollout_cache
    return total


def _ranks_of(shares: list[NodeAllocation]) -> tuple[list[int], int]:
    """Return the learner's ranks on a node, and how many devices sample there."""
    ranks = [x.first_rank + n for x in shares if x.team == "learner" for n in range(x.devices)]
    return ranks, sum(share.devices for share in shares) - len(ranks)


def _staged(config: Config, memory: Memory, shares: list[NodeAllocation]) -> int:
    """A second copy is there during an update, and while an older version is evaluated."""
    has_replica = any(share.team != "learner" for share in shares)
    stages = has_replica and config.weights.transport == "staged"
    return 2 * memory.staged_weights + memory.staged_frozen if stages else 0


def _of_queue(config: Config, model: Architecture, prompt: int) -> int:
    """Return the queue's size with every response that the lead allows at its full length."""
    batch, new_tokens = config.batch, config.rollout.max_new_tokens
    lead = config.staleness.max_lag if config.staleness.lead == "auto" else config.staleness.lead
    responses = (lead + 1) * batch.prompts * config.sampled_per_prompt
    each = new_tokens * TOKEN_BYTES
    for stream in needs_of(config).streams:
        if stream.travels:
            each += (prompt * stream.covers_prompt + new_tokens) * stream.bytes_per_token(model)
    return QUEUE_COPIES * responses * each
