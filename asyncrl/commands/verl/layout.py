"""This module converts how verl uses its GPUs: their number, the parallelism and the memory."""

import math

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.distillation import teacher_gpus
from asyncrl.commands.verl.entry import VerlTrainer
from asyncrl.commands.verl.overrides import ACTOR, MODEL, ROLLOUT, Overrides

MEGATRON, FSDP = f"{ACTOR}.megatron", f"{ACTOR}.fsdp_config"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"
OPTIMIZER = f"{ACTOR}.optim.override_optimizer_config"
DTYPES = {name: name for name in ("float32", "bfloat16", "float16")}
DTYPES |= {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
RECOMPUTE_LAYERS = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
OWN_ROLLOUT_GPUS = ("rollout.nnodes", "rollout.n_gpus_per_node")
USUAL_NODE = 8


def convert_layout(given: Overrides, result: Conversion, trainer: VerlTrainer) -> None:
    """Set the learner's ranks, the replicas, and the options that save memory."""
    nodes = given.whole("trainer.nnodes", default=1)
    per_node = given.whole("trainer.n_gpus_per_node", default=USUAL_NODE)
    rollout = _rollout_gpus(given, trainer, per_node)
    total = nodes * per_node + rollout
    ranks = _convert_learner(given, result, trainer, total - rollout if rollout else total // 2)
    used = ranks + _convert_replicas(given, result, rollout or total - ranks)
    if not rollout:
        result.note(
            f"verl shares {total} GPUs between the two sides. Here {ranks} train and "
            f"{used - ranks} sample."
        )
    if used > total:
        result.note(f"The script's parallel sizes need {used} GPUs here, and it has {total}.")
    result.set("run.device", "cuda")
    if used + teacher_gpus(result) > max(USUAL_NODE, per_node) or nodes > 1:
        result.set("run.launcher", "ray")
    longest = result.get("data.max_prompt_tokens") + result.get("rollout.max_new_tokens")
    _convert_memory(given, result, trainer, longest)


def convert_learner_alone(
    given: Overrides, result: Conversion, trainer: VerlTrainer, longest: int, usual_node: int
) -> None:
    """Give all GPUs to the learner, whose sequences have up to `longest` tokens."""
    nodes = given.whole("trainer.nnodes", default=1)
    per_node = given.whole("trainer.n_gpus_per_node", default=usual_node)
    _convert_learner(given, result, trainer, nodes * per_node)
    result.set("run.device", "cuda")
    result.set("run.launcher", "ray" if nodes > 1 else None)
    _convert_memory(given, result, trainer, longest)


def _convert_memory(
    given: Overrides, result: Conversion, trainer: VerlTrainer, longest: int
) -> None:
    _convert_micro_batch(given, result, longest)
    _convert_recomputation(given, result, trainer)
    _convert_offload(given, result)


def _rollout_gpus(given: Overrides, trainer: VerlTrainer, per_node: int) -> int:
    """Return the GPUs that verl gives to sampling alone, which is 0 if the two sides share."""
    if trainer.kind in ("fully_async", "one_step_off") or given.has(*OWN_ROLLOUT_GPUS):
        section, nodes, per_node = "rollout", 1, USUAL_NODE
    else:
        section, nodes = ROLLOUT, 0
    nodes = given.whole(f"{section}.nnodes", default=nodes, least=0)
    return int(nodes * given.whole(f"{section}.n_gpus_per_node", default=per_node, least=0))


def _convert_learner(given: Overrides, result: Conversion, trainer: VerlTrainer, gpus: int) -> int:
    """Lay out the learner on about this many GPUs, and return its ranks."""
    given.ignore(f"{FSDP}.*" if trainer.is_megatron else f"{MEGATRON}.*")
    tensor = given.whole(f"{MEGATRON}.tensor_model_parallel_size", default=1)
    stages = given.whole(f"{MEGATRON}.pipeline_model_parallel_size", default=1)
    sizes = [f"{MEGATRON}.context_parallel_size"]
    if not trainer.is_megatron:
        sizes = [f"{section}.ulysses_sequence_parallel_size" for section in (ACTOR, FSDP)]
        sizes.append(f"{ACTOR}.veomni.ulysses_parallel_size")
    context = max(given.whole(key, default=1) for key in sizes)
    expert_keys = (f"{MEGATRON}.expert_model_parallel_size", f"{ACTOR}.veomni.expert_parallel_size")
    experts = given.whole(*expert_keys, default=1)
    fewest = experts // math.gcd(experts, tensor * context)  # the experts must divide a stage
    copies = max(1, gpus // (tensor * stages * context * fewest)) * fewest
    result.set("learner.tensor_parallel", tensor)
    result.set("learner.pipeline_parallel", stages)
    result.set("learner.data_parallel", copies)
    result.set("learner.context_parallel", context if context > 1 else None)
    result.set("learner.expert_parallel", experts if experts > 1 else None)
    result.set("learner.dtype", given.choice(f"{MEGATRON}.dtype", f"{FSDP}.dtype", among=DTYPES))

    is_split = given.switch(f"{MEGATRON}.sequence_parallel", default=True) and tensor > 1
    is_sharded = given.switch(f"{MEGATRON}.use_distributed_optimizer", default=True)
    options = {
        "sequence_parallel": is_split or None,
        "use_distributed_optimizer": (is_sharded and copies * context > 1) or None,
    }
    for end in ("first", "last"):
        name = f"num_layers_in_{end}_pipeline_stage"
        options[name] = given.whole(f"{TRANSFORMER}.{name}")
    result.pass_to_megatron(options)
    if not trainer.is_megatron:
        result.note(
            "FSDP's sharding becomes the distributed optimizer, which shards Adam's state and not "
            "the weights or gradients. If those do not fit a GPU, trade learner.data_parallel for "
            "learner.tensor_parallel."
        )
        if context > 1:
            result.note(f"Ulysses' sequence parallelism becomes context_parallel = {context}.")
    return int(tensor * stages * context * copies)


def _convert_replicas(given: Overrides, result: Conversion, gpus: int) -> int:
    """Lay out the replicas on about this many GPUs, and return how many they take."""
    engine = given.whole(f"{ROLLOUT}.tensor_model_parallel_size", default=2)
    replicas = max(1, gpus // engine)
    result.set("rollout.engine", "sglang")
    result.set("rollout.tensor_parallel", engine)
    result.set("rollout.replicas", replicas)
    result.set("rollout.dtype", given.choice(f"{ROLLOUT}.dtype", among=DTYPES))
    result.set("rollout.max_running", given.whole(f"{ROLLOUT}.max_num_seqs"))
    options = {}
    if (name := given.peek(f"{ROLLOUT}.name", default="sglang")) == "sglang":
        options = given.take_below(f"{ROLLOUT}.engine_kwargs.sglang")
    for other in {"sglang", "vllm", "trtllm"} - {str(name)}:
        given.ignore(f"{ROLLOUT}.engine_kwargs.{other}.*")
    if given.take_if(f"{ROLLOUT}.name", "sglang", "vllm", "trtllm", "hf") and name != "sglang":
        result.note(f"SGLang samples here, in place of {name}.")
    if share := given.number(f"{ROLLOUT}.gpu_memory_utilization"):
        options["mem_fraction_static"] = share
    result.set("rollout.sglang_args", options)
    return int(engine * replicas)


def _convert_micro_batch(given: Overrides, result: Conversion, longest: int) -> None:
    is_dynamic = given.switch(f"{ACTOR}.use_dynamic_bsz")
    context = result.get("learner.context_parallel", 1)
    per_gpu = given.whole(f"{ACTOR}.ppo_max_token_len_per_gpu", default=16384)
    tokens, how = per_gpu * context, f"ppo_max_token_len_per_gpu {per_gpu} x {context} GPUs"
    if is_dynamic:
        given.ignore(f"{ACTOR}.ppo_micro_batch_size*")
    sequences = given.whole(f"{ACTOR}.ppo_micro_batch_size_per_gpu", default=0)
    if 0 < sequences * longest < tokens:
        tokens = sequences * longest
        how = f"ppo_micro_batch_size_per_gpu {sequences} x {longest} tokens"
    result.set("learner.micro_batch_tokens", tokens)
    result.note(f"micro_batch_tokens = {how} = {tokens}. It does not change the gradient.")


def _convert_recomputation(given: Overrides, result: Conversion, trainer: VerlTrainer) -> None:
    kinds = {"full": "full", "selective": "selective"}
    kind = given.choice(f"{TRANSFORMER}.recompute_granularity", among=kinds)
    key = f"{MODEL}.enable_gradient_checkpointing"
    if given.switch(key, default=not trainer.is_megatron) and kind is None:
        result.pass_to_megatron(RECOMPUTE_LAYERS)
    elif kind == "full":
        methods = {"uniform": "uniform", "block": "block"}
        method = given.choice(f"{TRANSFORMER}.recompute_method", among=methods)
        layers = given.whole(f"{TRANSFORMER}.recompute_num_layers")
        result.pass_to_megatron(RECOMPUTE_LAYERS)
        result.pass_to_megatron({"recompute_method": method, "recompute_num_layers": layers})
    elif kind == "selective":
        modules = given.take(f"{TRANSFORMER}.recompute_modules")
        result.pass_to_megatron({"recompute_granularity": kind, "recompute_modules": modules})


def _convert_offload(given: Overrides, result: Conversion) -> None:
    if result.get("learner.dtype", "bfloat16") != "bfloat16":
        return  # asyncrl offloads only in bfloat16, so these keys are listed as left out
    engines = (MEGATRON, FSDP, f"{ACTOR}.veomni")
    parked = [given.switch(f"{engine}.optimizer_offload") for engine in engines]
    on_host = [given.switch(f"{OPTIMIZER}.optimizer_cpu_offload")]
    on_host.append(given.switch(f"{FSDP}.offload_policy"))
    if not any(parked + on_host):
        return
    result.pass_to_megatron(
        {
            "use_distributed_optimizer": True,
            "optimizer_cpu_offload": True,
            "optimizer_offload_fraction": given.number(f"{OPTIMIZER}.optimizer_offload_fraction"),
            "overlap_cpu_optimizer_d2h_h2d": (
                given.switch(f"{OPTIMIZER}.overlap_cpu_optimizer_d2h_h2d") or None
            ),
        }
    )
    if not any(on_host):
        result.note(
            "optimizer_cpu_offload keeps the optimizer on the host, and steps it there. verl's "
            "optimizer_offload only parks it there between updates, so remove the option for "
            "faster steps if the optimizer fits the GPUs."
        )
