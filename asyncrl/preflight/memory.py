"""Rough memory needs, from shapes alone. Kernels' workspaces and fragmentation come on top."""

import math
from dataclasses import dataclass

from asyncrl.config import Config
from asyncrl.models.architecture import Architecture, tensor_shapes

BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
LOGIT_ROWS = 1024


@dataclass(frozen=True)
class Memory:
    """In bytes, on the rank that needs most."""

    learner_state: int  # weights, gradients and Adam's
    learner_activations: int
    rollout_weights: int
    rollout_cache: int  # if every running response reached its full length
    staged_weights: int  # one copy in /dev/shm; a node with several replicas has two in an update
    published_weights: int  # in the learner's host memory, over all its stages


def estimate_memory(config: Config, model: Architecture, longest_prompt: int) -> Memory:
    rollout = config.rollout
    shapes = tensor_shapes(model)
    parameters = sum(map(math.prod, shapes.values()))
    sequence = longest_prompt + rollout.max_new_tokens
    kv_heads = math.ceil(model.kv_heads / rollout.tensor_parallel)
    token_cache = 2 * model.layers * kv_heads * model.head_size * BYTES[rollout.dtype]
    published = parameters * BYTES[config.weights.dtype]
    return Memory(
        learner_state=_learner_state(config, shapes),
        learner_activations=_learner_activations(config, model, sequence),
        rollout_weights=parameters * BYTES[rollout.dtype] // rollout.tensor_parallel,
        rollout_cache=token_cache * sequence * rollout.max_running,
        staged_weights=published,
        published_weights=2 * published,  # the next version is made while the last is held
    )


def _learner_state(config: Config, shapes: dict[str, tuple[int, ...]]) -> int:
    learner, total = config.learner, 0.0
    stages, width = learner.pipeline_parallel, BYTES[learner.dtype]
    for name, shape in shapes.items():
        if name == "lm_head.weight" and stages > 1:
            continue  # on another stage than the embedding
        is_expert, in_layer = ".experts." in name, ".layers." in name
        split = learner.expert_parallel if is_expert else learner.tensor_parallel
        held = trained = math.prod(shape) / split
        if config.lora.rank:
            is_adapted = name.endswith("_proj.weight") and not is_expert
            trained = config.lora.rank * sum(shape) * is_adapted
        copies = max(learner.ranks // stages // split, 1)
        size = held * width + trained * _bytes_to_train(config, copies)
        total += size / stages if in_layer else size
    return int(total)


def _bytes_to_train(config: Config, copies: int) -> float:
    """For one parameter, of which so many ranks have a copy."""
    learner, options = config.learner, config.learner.megatron_args
    adam = 8.0 if learner.dtype == "float32" else 12.0  # two moments, and a float32 master copy
    if options.get("use_distributed_optimizer"):
        adam /= copies
    if options.get("optimizer_cpu_offload"):
        adam *= 1 - float(str(options.get("optimizer_offload_fraction", 1)))
    keeps_published = config.algo.method.proximal == "published"
    snapshots = bool(config.algo.kl_coef) + (keeps_published and config.staleness.publish_every > 1)
    return 4 + adam + snapshots * BYTES[learner.dtype]


def _learner_activations(config: Config, model: Architecture, sequence: int) -> int:
    learner, options = config.learner, config.learner.megatron_args
    split = learner.tensor_parallel
    stream = model.hidden_size / (split if options.get("sequence_parallel") else 1)
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    mlp = 4 * model.mlp_size
    if model.experts:  # each chosen expert also gets a copy of the token
        mlp = model.experts_per_token * (mlp + 2 * model.hidden_size)
    layer = 6 * stream + (2 * attention + mlp) / split
    # The first stage has 1/PP of the layers and PP micro-batches in flight, so PP cancels out.
    kept = model.layers * layer
    if options.get("recompute_granularity") == "full":
        kept = model.layers * stream + layer
    tokens = max(learner.micro_batch_tokens, sequence) / learner.context_parallel
    logits = 3 * 4 * LOGIT_ROWS * model.vocab_size / split
    return int(tokens * kept * BYTES[learner.dtype] + logits)
