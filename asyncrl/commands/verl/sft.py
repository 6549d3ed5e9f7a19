"""This module converts a script for one of verl's SFT trainers into a config for `asyncrl sft`."""

from asyncrl.commands.verl.algorithm import convert_optimizer
from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.data import convert_files, inspect_files
from asyncrl.commands.verl.entry import VerlTrainer
from asyncrl.commands.verl.layout import convert_learner_alone
from asyncrl.commands.verl.overrides import Overrides
from asyncrl.commands.verl.schedule import UpdateCounts, convert_length, convert_rate

EACH_STEP = UpdateCounts(1, 1)


def convert_sft(given: Overrides, result: Conversion, trainer: VerlTrainer, is_older: bool) -> None:
    """Set all but the model and the records. `is_older` says that it is `fsdp_sft_trainer`."""
    result.command = "sft"
    data = inspect_files(convert_files(given, result), "data_source")
    _convert_columns(given, result, is_older)
    if data and "enable_thinking" in data.columns:
        result.mark(
            "verl passes each row's enable_thinking to the chat template. Here "
            "data.chat_template_args has one value for all rows."
        )
    longest = given.whole("data.max_length", default=1024)
    result.set("data.max_row_tokens", longest)
    if given.text("data.truncation", default="error") != "error":
        result.note(f"Rows over {longest} tokens are skipped here, and verl would cut them.")
    prompts = given.whole("data.train_batch_size", default=256)
    result.set("batch.prompts", prompts)
    convert_length(given, result, trainer, EACH_STEP, data.rows if data else None)
    _convert_intervals(given, result, data.rows // prompts if data else 0)
    convert_rate(given, result, trainer, EACH_STEP)
    convert_optimizer(given, result, trainer)
    convert_learner_alone(given, result, trainer, longest, usual_node=8 if is_older else 1)
    result.harmless += given.remove("model", "optim")  # These choose Hydra's groups of defaults.
    if is_older:
        result.note("The loss is a mean over a step's tokens here, and over micro-batches in verl.")


def _convert_columns(given: Overrides, result: Conversion, is_older: bool) -> None:
    if is_older and not given.switch("data.multiturn.enable"):
        result.set("data.prompt_key", _column(given, "prompt", "question"))
        result.set("data.answer_key", _column(given, "response", "answer"))
        return given.ignore("data.multiturn.*")
    section = "data.multiturn" if is_older else "data"
    result.set("data.prompt_key", given.text(f"{section}.messages_key", default="messages"))
    given.take_if(f"{section}.tools_key", "tools", None)
    given.take_if(f"{section}.enable_thinking_key", "enable_thinking", None)
    if is_older:
        given.ignore("data.prompt_*key*", "data.response_*key*")
    if isinstance(thinks := given.peek("data.enable_thinking_default"), bool):
        arguments = result.get("data.chat_template_args", {})
        result.set("data.chat_template_args", arguments | {"enable_thinking": thinks})
    given.take_if("data.enable_thinking_default", True, False, None, "none")


def _column(given: Overrides, kind: str, usual: str) -> str:
    """Join a column's name with the one key that reaches into it, if the script has that."""
    name: str = given.text(f"data.{kind}_key", default=usual)
    match given.peek(key := f"data.{kind}_dict_keys"):
        case [str(inner)]:
            given.take(key)
            return f"{name}.{inner}"
    given.take_if(key, None, [])
    return name


def _convert_intervals(given: Overrides, result: Conversion, epoch_steps: int) -> None:
    """Set the intervals. `epoch_steps` is 0 if the rows could not be counted."""

    def steps_of(key: str) -> int:
        if epoch_steps and given.take_if(key, "after_each_epoch"):
            return epoch_steps
        if given.peek(key) == "after_each_epoch":
            result.harmless += given.remove(key)
            return 0
        return max(0, int(given.whole(key, default=0, least=-1)))

    test, save = steps_of("trainer.test_freq"), steps_of("trainer.save_freq")
    kept = given.whole("trainer.max_actor_ckpt_to_keep", least=-1)
    result.set("eval.every_steps", test or result.get("run.steps"))  # verl evaluates at the end.
    result.set("checkpoint.every_steps", save or None)
    result.set("checkpoint.keep_last", kept if kept and kept > 0 else None)
