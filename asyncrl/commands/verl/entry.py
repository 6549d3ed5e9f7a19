"""This module works out which of verl's trainers a command starts, and on which base config."""

import re
from dataclasses import dataclass
from typing import Literal

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.overrides import ACTOR, OVERRIDE, Overrides
from asyncrl.commands.verl.unknown import as_written

TrainerKind = Literal["sync", "one_step_off", "fully_async", "colocate_async", "separate_async"]

# These start the trainers whose behaviour the importer knows. Others may do anything.
KNOWN_MODULES = re.compile(
    r"verl\.trainer\.(main_ppo(_v0|_sync)?|fsdp_sft_trainer|sft_trainer(_ray)?)"
    r"|(verl\.experimental|recipe)\.(fully_async_policy\.fully_async_main|one_step_off_policy\.main_ppo)"
    r"|recipe\.dapo(\.src)?\.main_dapo|(recipe\.)?spin\.main_spin"
)
KNOWN_CONFIGS = re.compile(
    r"((_generated_|fully_async_|one_step_off_)?ppo|dapo|spin)(_megatron)?_trainer(\.yaml)?"
    r"|sft_trainer(_engine)?(\.yaml)?"
)
KNOWN_FOLDERS = re.compile(r"(\./)?config/?|.*(verl/trainer|_policy|recipe/dapo|spin)/config/?")
OTHER_PROGRAMS = {
    "main_generation": "generation without training",
    "main_eval": "scoring without training",
    "distill": "a recipe for distillation with a loss of its own",
    "gkd": "a recipe for distillation with a loss of its own",
}
HYDRA_OPTIONS = {"--config-name": "name", "-cn": "name", "--config-path": "path", "-cp": "path"}


@dataclass(frozen=True)
class VerlCommand:
    """A command is split into the program that it starts, Hydra's options, and the rest."""

    module: str | None
    config: dict[str, str]  # the base config's "name" and "path", where the command gives them
    words: list[str]
    launcher: list[str]  # the words before the overrides, such as torchrun's options


@dataclass(frozen=True)
class VerlTrainer:
    """These facts about verl's trainer decide its defaults, and what its steps mean."""

    kind: TrainerKind
    is_megatron: bool
    is_dapo_recipe: bool
    is_spin: bool


def split_command(words: list[str]) -> VerlCommand:
    """Split a command. Without a launcher at its start, it is taken for verl's usual trainer."""
    module, start = None, 0
    if words and OVERRIDE.fullmatch(words[0]):
        module = "verl.trainer.main_ppo"
    for place, word in enumerate(words):
        if (match := OVERRIDE.fullmatch(word)) and "." in match[1]:
            break
        if word.endswith(".py") and not word.startswith("-") and not match:
            dotted = word.removesuffix(".py").replace("/", ".")
            module, start = re.sub(r".*\.(?=verl\.[te]|recipe\.)", "", dotted), place + 1
        elif place and words[place - 1] == "-m":
            module, start = word, place + 1
    config, rest, remaining = {}, [], iter(words[start if module else 1 :])
    for word in remaining:
        option, equals, value = word.partition("=")
        if option in HYDRA_OPTIONS:
            config[HYDRA_OPTIONS[option]] = value if equals else next(remaining, "")
        else:
            rest.append(word)
    return VerlCommand(module, config, rest, words[:start])


def find_trainer(command: VerlCommand, given: Overrides, result: Conversion) -> VerlTrainer:
    """Return the trainer, and mark a program or a base config that the importer does not know."""
    module, name = as_written(command.module or ""), as_written(command.config.get("name", ""))
    other = next((what for word, what in OTHER_PROGRAMS.items() if word in module), None)
    if other:
        result.mark(
            f"The script starts {module}, which is {other}. asyncrl does not have that, and this "
            "config would train by reinforcement learning instead."
        )
    elif not KNOWN_MODULES.fullmatch(module):
        result.mark(
            f"The script starts {module or 'a program'}, which is not one of verl's own trainers. "
            "Whatever that recipe changes in the algorithm is not in this config."
        )
    folder = as_written(command.config.get("path", "config"))
    is_known = KNOWN_CONFIGS.fullmatch(name or "ppo_trainer") and KNOWN_FOLDERS.fullmatch(folder)
    if not is_known and not other:
        result.mark(
            f"The script builds on the Hydra config {name or 'ppo_trainer'} in {folder} "
            "(--config-name, --config-path), which was not read. Give its settings as key=value "
            "after the script's name."
        )
    engine = given.text("model_engine", f"{ACTOR}.strategy", default="")
    is_megatron = "megatron" in name + engine or given.has(f"{ACTOR}.megatron.*")
    if engine.startswith("fsdp") or engine == "dp":
        is_megatron = False
    kind = _kind(module + name, given)
    return VerlTrainer(kind, is_megatron, "main_dapo" in module, "main_spin" in module)


def _kind(names: str, given: Overrides) -> TrainerKind:
    if "fully_async" in names or given.has("async_training.*", "rollout.total_rollout_steps"):
        return "fully_async"
    if "one_step_off" in names:
        return "one_step_off"
    modes = {mode: mode for mode in ("sync", "colocate_async", "separate_async")}
    kind: TrainerKind = given.choice("trainer.v1.trainer_mode", among=modes, default="sync")
    return kind
