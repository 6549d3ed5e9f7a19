"""verl's SFT trainers name the keys of its PPO trainer otherwise, and have other defaults.

This module gives those keys the PPO trainer's names, so that the same code converts both.
"""

import re

from asyncrl.commands.verl.entry import VerlCommand
from asyncrl.commands.verl.overrides import ACTOR, MODEL, Overrides

OLDER_TRAINER = "fsdp_sft_trainer"
DEFAULTS = ["data.train_batch_size=256", "trainer.total_epochs=4", "trainer.seed=1"]
DEFAULTS_OF_NEWER = [
    "optim.lr=1e-3",
    "data.use_dynamic_bsz=True",
    "data.max_token_len_per_gpu=8192",
]
DEFAULTS_OF_OLDER = [
    *("optim.lr=1e-5", "optim.betas=[0.9,0.95]", "optim.lr_scheduler=cosine"),
    *("optim.lr_warmup_steps_ratio=0.1", "data.micro_batch_size_per_gpu=4"),
]
# A name stands for one key, or with a final dot for all below it. The first that fits counts.
PPO_NAMES = {
    "engine": "model_engine",
    "model.partial_pretrain": f"{MODEL}.path",
    "model.strategy": f"{ACTOR}.strategy",
    "model.fsdp_config.": f"{ACTOR}.fsdp_config.",
    "model.": f"{MODEL}.",
    "optim.lr_scheduler": f"{ACTOR}.optim.lr_scheduler_type",
    "optim.warmup_steps_ratio": f"{ACTOR}.optim.lr_warmup_steps_ratio",
    "optim.": f"{ACTOR}.optim.",
    "ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    "use_remove_padding": f"{MODEL}.use_remove_padding",
    "checkpoint.": f"{ACTOR}.checkpoint.",
    "trainer.checkpoint.": f"{ACTOR}.checkpoint.",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    "trainer.seed": "data.seed",
    "data.micro_batch_size": f"{ACTOR}.ppo_micro_batch_size",
    "data.micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "data.max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    "data.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    "data.chat_template": f"{MODEL}.custom_chat_template",
}
TORCHRUN = {"nnodes": "trainer.nnodes", "nproc_per_node": "trainer.n_gpus_per_node"}


def sft_overrides(command: VerlCommand) -> Overrides:
    """Return the trainer's defaults, the script's overrides and torchrun's sizes, in that order."""
    engines = [word for word in command.words if word.startswith("engine=")]
    section = re.search("megatron|veomni", engines[-1]) if engines else None
    names = PPO_NAMES | {"engine.": f"{ACTOR}.{section[0] if section else 'fsdp_config'}."}

    def rename(key: str) -> str:
        for old, new in names.items():
            if key == old or (old.endswith(".") and key.startswith(old)):
                return new + key.removeprefix(old)
        return key

    defaults = DEFAULTS_OF_OLDER if OLDER_TRAINER in (command.module or "") else DEFAULTS_OF_NEWER
    return Overrides([*DEFAULTS, *defaults, *command.words, *_sizes(command.launcher)], rename)


def _sizes(launcher: list[str]) -> list[str]:
    words = []
    for word, following in zip(launcher, [*launcher[1:], ""], strict=False):
        option, equals, value = word.removeprefix("--").partition("=")
        if key := TORCHRUN.get(option.replace("-", "_")):
            words.append(f"{key}={value if equals else following}")
    return words
