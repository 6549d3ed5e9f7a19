"""Rough memory needs, from shapes alone. Kernels' workspaces and fragmentation come on top."""

import math
from dataclasses import dataclass

from asyncrl.config import Config
from asyncrl.models.architecture import Architecture, tensor_shapes

BYTES = {"float32": 4, "bfloat16": 2}
LOGIT_ROWS = 1024


@dataclass(frozen=True)
class Memory:
    """In bytes, on the rank that needs most."""

    learner_state: int  # weights, gradients and Adam's
    learner_activations: int
    rollout_weights: int
    rollout_cache: int  # if every running response reached its full length
    staged_weights: int  # in /dev/shm, for each replica on a node
    published_weights: int  # in the learner's host memory, over all its stages


def estimate_memory(config: Config, model: Architecture, longest_prompt: int) -> Memory:
    rollout = config.rollout
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(model).items()}
    parameters = sum(sizes.values())
    sequence = longest_prompt + rollout.max_new_tokens
    kv_heads = math.ceil(model.kv_heads / rollout.tensor_parallel)
    token_cache = 2 * model.layers * kv_heads * model.head_size * BYTES[rollout.dtype]
    published = parameters * BYTES[config.weights.dtype]
    return Memory(
        learner_state=_learner_state(config, sizes),
        learner_activations=_learner_activations(config, model, sequence),
        rollout_weights=parameters * BYTES[rollout.dtype] // rollout.tensor_parallel,
        rollout_cache=token_cache * sequence * rollout.max_running,
        staged_weights=published,
        published_weights=2 * published,  # the next version is made while the last is held
    )


def _learner_state(config: Config, sizes: dict[str, int]) -> int:
    learner = config.learner
    in_layers = sum(size for name, size in sizes.items() if ".layers." in name)
    in_stage = in_layers / learner.pipeline_parallel + sizes["model.embed_tokens.weight"]
    if learner.pipeline_parallel == 1:
        in_stage = sum(sizes.values())
    adam = 8.0 if learner.dtype == "float32" else 12.0  # two moments, and a float32 master copy
    if learner.megatron_args.get("use_distributed_optimizer"):
        adam /= learner.data_parallel
    return int(in_stage / learner.tensor_parallel * (BYTES[learner.dtype] + 4 + adam))


def _learner_activations(config: Config, model: Architecture, sequence: int) -> int:
    learner, options = config.learner, config.learner.megatron_args
    split = learner.tensor_parallel
    stream = model.hidden_size / (split if options.get("sequence_parallel") else 1)
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    layer = 6 * stream + (2 * attention + 4 * model.mlp_size) / split
    # The first stage has 1/PP of the layers and PP micro-batches in flight, so PP cancels out.
    kept = model.layers * layer
    if options.get("recompute_granularity") == "full":
        kept = model.layers * stream + layer
    tokens = max(learner.micro_batch_tokens, sequence)
    logits = 3 * 4 * LOGIT_ROWS * model.vocab_size / split
    return int(tokens * kept * BYTES[learner.dtype] + logits)
