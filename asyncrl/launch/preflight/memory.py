"""This module estimates memory from shapes alone. Workspaces and fragmentation come on top."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.models.architecture import (
    Architecture,
    cache_bytes_per_token,
    family_of,
    layers_of,
    state_bytes_per_sequence,
    weight_bytes,
)
from asyncrl.models.family import OUTPUT, Layer, TensorRule
from asyncrl.models.packing.pack import KEYS_PER_TOKEN
from asyncrl.weights.transport import frozen_bytes

BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
GIB = 2**30
LOGIT_ROWS = 1024
DELTA_RULE_CHUNK = 64
OFFLOADED_BYTES = 18  # a parameter's master copy, two moments, gradient, and pinned 16-bit copy
USUAL_GPU_GIB, LARGEST_GPU_GIB = 80, 288
SURE_SHARE = 0.8  # of the estimated activations, since the estimate is rough
ACTIVATIONS_REMEDY = (
    "Lower learner.micro_batch_tokens, set learner.megatron_args.recompute_granularity, or split "
    "the model further"
)
LEARNER_REMEDY = (
    "Raise learner.tensor_parallel, pipeline_parallel or expert_parallel, or set "
    "learner.megatron_args.use_distributed_optimizer or lora.rank"
)


@dataclass(frozen=True)
class Memory:
    """These sizes are in bytes, on the rank that needs most."""

    learner_state: int  # weights, gradients and Adam's, with any critic's and reference
    learner_activations: int  # of a full micro-batch, or of the longest sequence or pair if longer
    packed_activations: int  # of a full micro-batch, which even short responses add up to
    rollout_weights: int
    rollout_cache: int  # if every running response reached its full length
    staged_weights: int  # one copy in /dev/shm; a node with several replicas has two in an update
    staged_frozen: int  # with LoRA, the model without its adapters is staged too
    published_weights: int  # in the learner's host memory, over all its stages
    checkpoint_copy: int  # in a rank's host memory, while a checkpoint is written
    offloaded_optimizer: int  # in a rank's host memory


class RankParameters(NamedTuple):
    """These counts say how many parameters one learner rank holds, trains and updates."""

    held: float
    trained: float
    updated: float  # those that it keeps Adam's state for


def estimate_memory(config: Config, model: Architecture, longest_prompt: int) -> Memory:
    """Estimate what the learner's ranks, the replicas and their hosts hold at most."""
    rollout, learner = config.rollout, config.learner
    sequence, samples = longest_prompt + rollout.max_new_tokens, config.replicas > 0
    token_cache = cache_bytes_per_token(model, rollout.dtype, rollout.tensor_parallel)
    fixed_cache = state_bytes_per_sequence(model, rollout.dtype, rollout.tensor_parallel)
    published = weight_bytes(model, config.weights.dtype) * samples

    held, trained, updated = _most_parameters(config, model)
    options, width, adam = learner.megatron_args, BYTES[learner.dtype], adam_bytes(config)
    offloaded = 0.0
    if options.get("optimizer_cpu_offload"):
        offloaded = updated * float(str(options.get("optimizer_offload_fraction", 1)))
    keeps_published = config.algo.method.proximal == "published"
    keeps_published = keeps_published and config.staleness.publish_every > 1
    needs, models = needs_of(config), trained_models(config)
    # A reference from other weights is a copy of them all, and not only of the trained ones.
    copied = needs.has_reference * (held if config.algo.reference else trained)
    copied += keeps_published * trained
    state = models * (held * width + trained * 4 + (updated - offloaded) * adam) + copied * width
    frozen = held if config.lora.rank else 0
    step_tokens = config.batch.prompts * config.batch.samples_per_prompt * sequence
    packed = min(learner.micro_batch_tokens, step_tokens // learner.data_parallel)
    # The responses that a loss compares are in one micro-batch, however long they are.
    together = config.batch.samples_per_prompt if needs.keeps_groups_together else 1
    together = 2 if needs.trains_on_pairs else together
    longest = sequence + (together - 1) * (
        rollout.max_new_tokens if needs.shares_prefixes else sequence
    )
    return Memory(
        learner_state=int(state),
        learner_activations=_activations(config, model, max(learner.micro_batch_tokens, longest)),
        packed_activations=_activations(config, model, packed),
        rollout_weights=weight_bytes(model, rollout.dtype) // rollout.tensor_parallel * samples,
        rollout_cache=(token_cache * sequence + fixed_cache) * rollout.max_running * samples,
        staged_weights=published,
        staged_frozen=frozen_bytes(config, model) * samples,
        published_weights=2 * published,  # the next version is made while the last is held
        checkpoint_copy=int(models * (frozen * width + updated * (width + adam))),
        offloaded_optimizer=int(models * offloaded * OFFLOADED_BYTES),
    )


def trained_models(config: Config) -> int:
    """A critic counts as a second policy, although it has no output layer."""
    return 1 + needs_of(config).has_critic


def adam_bytes(config: Config) -> int:
    """Adam keeps two moments for a parameter, and a float32 master copy of a 16-bit one."""
    return 8 if config.learner.dtype == "float32" else 12


def check_gpu_memory(config: Config, memory: Memory, measured: int | None) -> list[str]:
    """Refuse a run whose state, or that with a micro-batch, cannot fit, and return warnings."""
    stated = config.cluster.gpu_memory_gb
    if config.run.device != "cuda" or stated == 0:
        return []
    known = stated * GIB if stated else measured
    limit, usual = known or LARGEST_GPU_GIB * GIB, known or USUAL_GPU_GIB * GIB
    needs = {"a replica's weights": (memory.rollout_weights, "Raise rollout.tensor_parallel")}
    if config.mode.trains:
        in_a_pass = memory.learner_state + int(SURE_SHARE * memory.packed_activations)
        needs = {
            "the learner's weights and optimizer": (memory.learner_state, LEARNER_REMEDY),
            **needs,
            "the learner's state and a micro-batch's activations": (in_a_pass, ACTIVATIONS_REMEDY),
        }
    for what, (size, remedy) in needs.items():
        if size > limit:
            raise ConfigError(
                f"The run cannot fit its GPUs' memory: {what} take {size / GIB:,.1f} GiB on each "
                f"GPU, and {'one has' if known else 'no GPU has more than'} {limit / GIB:,.0f} "
                f"GiB. {remedy}. If your GPUs are larger, set cluster.gpu_memory_gb; 0 turns this "
                "check off."
            )
    total = memory.learner_state + memory.learner_activations
    if config.mode.trains and total > usual:
        return [
            f"With activations, a learner's GPU needs about {total / GIB:,.0f} GiB, which is more "
            f"than {usual / GIB:,.0f} GiB (cluster.gpu_memory_gb). Lower "
            "learner.micro_batch_tokens, recompute activations, or split the model further."
        ]
    return []


def _stages(config: Config, model: Architecture) -> list[dict[Layer, float]]:
    """Count the layers of each kind in each pipeline stage, as if all stages were equally long."""
    count = config.learner.pipeline_parallel
    slices = [layer for layer in layers_of(model) for _ in range(count)]
    stages = [Counter(slices[stage * model.layers :][: model.layers]) for stage in range(count)]
    return [{layer: number / count for layer, number in stage.items()} for stage in stages]


def _most_parameters(config: Config, model: Architecture) -> RankParameters:
    """Take the layers of the fullest stage, and add the embedding that an end stage has."""
    family = family_of(model)
    outer = dict(family.outer_tensors(model))
    if config.learner.pipeline_parallel > 1:
        outer.pop(OUTPUT, None)  # It is on another stage than the embedding.
    totals = []
    for stage in _stages(config, model):
        shares = [_share_of(config, rule, 1) for rule in outer.values()]
        for layer, count in stage.items():
            rules = family.layer_tensors(model, layer).values()
            shares += [_share_of(config, rule, count) for rule in rules]
        totals.append(RankParameters(*map(sum, zip(*shares, strict=True))))
    return RankParameters(*map(max, zip(*totals, strict=True)))


def _share_of(config: Config, rule: TensorRule, count: float) -> RankParameters:
    """Work out what one rank has of `count` tensors that follow this rule."""
    learner, shapes = config.learner, rule.shapes.values()
    split = learner.expert_parallel if rule.split == "experts" else learner.tensor_parallel
    held = sum(map(math.prod, shapes)) / (1 if rule.split == "none" else split) * count
    trained = 0 if rule.is_buffer else held
    if config.lora.rank:
        trained = config.lora.rank * sum(map(sum, shapes)) * rule.takes_adapter * count
    is_distributed = learner.megatron_args.get("use_distributed_optimizer")
    sharers = max(learner.ranks // learner.pipeline_parallel // split, 1) if is_distributed else 1
    return RankParameters(held, trained, trained / sharers)


def _kept_by_attention(model: Architecture, layer: Layer) -> float:
    """Count the numbers that a layer's attention keeps for a token, on all its ranks together."""
    if shape := layer.linear:
        # The convolution keeps its shifted inputs. The delta rule keeps about a dozen float32
        # tensors of the values' width, and a float32 state for each chunk of tokens.
        convolution = (shape.kernel_size + 2) * sum(shape.channels)
        return convolution + 2 * (12 * shape.channels[-1] + shape.state_size / DELTA_RULE_CHUNK)
    heads = (2 if layer.gates_attention else 1) * model.heads + model.kv_heads
    return 4 * heads * model.head_size


def _activations(config: Config, model: Architecture, tokens: int) -> int:
    learner, options = config.learner, config.learner.megatron_args
    split = learner.tensor_parallel
    stream = model.hidden_size / (split if options.get("sequence_parallel") else 1)
    # A key and a value, times the copies that the sequences of a shared prefix may have of them.
    copies = (
        2 * model.head_size * (KEYS_PER_TOKEN if needs_of(config).shares_prefixes else 0) / split
    )

    def kept_by(layer: Layer) -> float:
        mlp = 4 * layer.mlp_size
        if layer.router:  # Each chosen expert also gets a copy of the token.
            mlp = model.experts_per_token * (mlp + 2 * model.hidden_size)
        mlp += 4 * layer.shared_size
        attention = _kept_by_attention(model, layer)
        keys = 0 if layer.linear else copies * model.kv_heads
        return 6 * stream + (attention + mlp) / split + keys

    # The last stage has one micro-batch in flight, and each stage before it has one more.
    kept = max(
        in_flight * sum(count * kept_by(layer) for layer, count in stage.items())
        for in_flight, stage in enumerate(reversed(_stages(config, model)), start=1)
    )
    if options.get("recompute_granularity") == "full":
        kept = model.layers * stream + max(map(kept_by, layers_of(model)))
    kept += copies * model.heads  # their gradients in one layer, for each query head
    logits = 3 * 4 * LOGIT_ROWS * model.vocab_size / split
    return int(tokens / learner.context_parallel * kept * BYTES[learner.dtype] + logits)
