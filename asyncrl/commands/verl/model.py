"""This module converts the model: its path, changes to its config, LoRA and routing replay."""

from asyncrl.commands.verl.conversion import MISSING, Conversion
from asyncrl.commands.verl.keys import TRANSFORMER
from asyncrl.commands.verl.overrides import ACTOR, MODEL, ROLLOUT, Overrides

# Each of these names all the projections that asyncrl's adapters cover.
ALL_PROJECTIONS = (
    {"all-linear"},
    {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"},
    {"linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"},
)
DROPOUTS = ("attention_dropout", "embd_pdrop", "resid_pdrop")


def convert_model(given: Overrides, result: Conversion) -> None:
    """Set `model`, `lora`, `learner.replay_routing` and `learner.freeze_vision`."""
    path = given.text(f"{MODEL}.path")
    result.set("model.path", path or MISSING)
    if not path and f"{MODEL}.path" not in given.left:
        result.mark("The script names no model. Set model.path.")
    for key in (f"{MODEL}.tokenizer_path", f"{MODEL}.hf_config_path", "data.tokenizer"):
        given.take_if(key, None, path)
    if given.peek(f"{ACTOR}.megatron.use_dist_checkpointing"):
        result.note(
            "The first weights are those of model.path. verl loads dist_checkpointing_path, so "
            "make sure that it holds the same ones."
        )
    _convert_config(given, result)
    _convert_lora(given, result)
    _convert_replay(given, result)
    _convert_freezing(given, result)


def _convert_config(given: Overrides, result: Conversion) -> None:
    prefix = f"{MODEL}.override_config"
    result.harmless += given.remove(f"{prefix}*attn_implementation")
    given.take_if(f"{prefix}.moe_config.freeze_moe_router", False)
    if cited := given.remove(f"{prefix}.moe_config.*"):
        result.mark("asyncrl trains a model's routers, and has no moe_config.", cited)
    for section in (prefix, f"{prefix}.model_config"):
        for name in DROPOUTS:
            given.take_if(f"{section}.{name}", 0)
    if cited := given.remove(*(f"{prefix}*.{name}" for name in DROPOUTS)):
        result.mark("asyncrl trains without dropout.", cited)
    result.set(
        "model.overrides", given.take_below(f"{prefix}.model_config") | given.take_below(prefix)
    )


def _convert_lora(given: Overrides, result: Conversion) -> None:
    # verl has one set of keys for PEFT, and one with other defaults for Megatron.
    peft = [f"{MODEL}.{name}" for name in ("lora_alpha", "target_modules", "exclude_modules")]
    peft_rank = given.whole(f"{MODEL}.lora_rank", default=0, least=0)
    rank = given.whole(f"{MODEL}.lora.rank", default=0, least=0)
    adapter = given.text(f"{MODEL}.lora_adapter_path")
    if rank:
        alpha = given.number(f"{MODEL}.lora.alpha", default=32)
        targets = f"{MODEL}.lora.target_modules"
        given.ignore(*peft)
    else:
        rank, alpha = peft_rank, given.number(f"{MODEL}.lora_alpha", default=16)
        targets = f"{MODEL}.target_modules"
        given.ignore(f"{MODEL}.lora.*", *[] if rank else peft)
    if adapter:
        _start_from(adapter, result, has_rank=rank > 0)
    if not rank:
        return
    names = given.peek(targets, default="all-linear")
    if set(map(str, names if isinstance(names, list) else [names])) in ALL_PROJECTIONS:
        given.take(targets)
    result.set("lora.rank", rank)
    result.set("lora.alpha", alpha)
    result.note("LoRA adapts the attention and MLP projections here, and never a model's experts.")


def _start_from(adapter: str, result: Conversion, has_rank: bool) -> None:
    result.note(
        "model.path is the script's lora_adapter_path. Its base is the model that the adapter's "
        f"own config names, so make sure that this is {result.get('model.path')}. The run starts "
        "from the two merged, and a KL term is measured against that."
    )
    result.set("model.path", adapter)
    if not has_rank:
        result.mark("verl goes on training the LoRA adapter alone. Set lora.rank and lora.alpha.")


def _convert_freezing(given: Overrides, result: Conversion) -> None:
    """With Megatron, verl has one switch for the vision encoder and one for its projection."""
    tower = given.switch(f"{ACTOR}.freeze_vision_tower")
    encoder = given.switch(f"{TRANSFORMER}.freeze_vision_model")
    projection = given.switch(f"{TRANSFORMER}.freeze_vision_projection")
    result.set("learner.freeze_vision", tower or encoder or None)
    if not tower and encoder != projection:
        result.mark(
            "learner.freeze_vision is one switch for the vision tower. Of the encoder and its "
            "projection, the script freezes only one."
        )


def _convert_replay(given: Overrides, result: Conversion) -> None:
    keys = [f"{ACTOR}{engine}.router_replay.mode" for engine in (".megatron", ".veomni", "")]
    modes = [given.choice(key, among={"R2": "R2", "R3": "R3", "disabled": None}) for key in keys]
    given.switch(f"{ROLLOUT}.enable_rollout_routing_replay")  # alone, it only records the routes
    if any(modes):
        result.set("learner.replay_routing", True)
    if "R2" in modes:
        result.note(
            "replay_routing replays the experts that the sampler chose, as verl's R3 does. The "
            "script's R2 replays those of the learner's own first pass."
        )
