"""This module converts verl's data and evaluation, and looks into the training files."""

import os
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.json as pj
import pyarrow.parquet as pq

from asyncrl.commands.verl.conversion import MISSING, Conversion
from asyncrl.commands.verl.overrides import MODEL, ROLLOUT, Overrides

MEDIA = {"video": "videos", "audio": "audios"}  # with verl's column for each
SINGLE_TURN = "single_turn_agent"
# Each piece of advice is given if the script has one of its keys.
COUNTERPARTS = {
    "Write each tool as a function or a class in env.tools, and list MCP servers in env.mcp.": (
        f"{ROLLOUT}.multi_turn.tool_config_path",
        "data.tool_config_path",
    ),
    "List the functions in env.tools, without verl's decorator.": (
        f"{ROLLOUT}.multi_turn.function_tool_path",
        "data.function_tool_path",
    ),
    "Write the interaction as a class with reset and step, in env.fn.": (
        f"{ROLLOUT}.multi_turn.interaction_config_path",
    ),
    "Write the agent loop as env.fn, or as env.agent if it uses OpenAI's client.": (
        f"{ROLLOUT}.agent.agent_loop_config_path",
    ),
}


@dataclass(frozen=True)
class TrainingData:
    """These facts about the training files decide things that a script does not say."""

    rows: int
    columns: set[str]
    sources: set[str]  # by which verl chooses each row's reward
    agents: set[str]


def convert_data(given: Overrides, result: Conversion) -> TrainingData | None:
    """Set the data, the lengths and the evaluation. Return None if the files cannot be read."""
    files = convert_files(given, result)
    result.set("data.prompt_key", given.text("data.prompt_key", default="prompt"))
    _convert_sampling(given, result)

    data = inspect_files(files, given.peek("data.reward_fn_key", default="data_source"))
    _convert_images(given, result, data)
    for kind, usual in MEDIA.items():
        column = given.peek(f"data.{kind}_key", default=usual)
        if str(column) in data.columns if data else given.has(f"data.{kind}_key"):
            result.mark(
                f"verl would read {usual} from the column {column}, and asyncrl trains on text "
                "and images alone.",
                given.remove(f"data.{kind}_key"),
            )
        given.ignore(f"data.{kind}_key")
    _mark_tools(given, result, data.agents if data else set())
    return data


def convert_files(given: Overrides, result: Conversion) -> str | list[str] | None:
    """Set the files, their order and the chat template, and return the training files."""
    files = _files(given, "data.train_files")
    result.set("data.train", files or MISSING)
    if not files and "data.train_files" not in given.left:
        result.mark("The script has no data.train_files. Set data.train.")
    result.set("data.eval", _files(given, "data.val_files"))
    result.set("data.chat_template", given.text(f"{MODEL}.custom_chat_template"))
    result.set("data.chat_template_args", given.take_below("data.apply_chat_template_kwargs"))
    result.set("run.seed", given.whole("data.seed", least=0))
    if not given.switch("data.shuffle", default=True):
        result.set("data.shuffle", False)
    return files


def _convert_images(given: Overrides, result: Conversion, data: TrainingData | None) -> None:
    if data and str(given.peek("data.image_key", default="images")) not in data.columns:
        return given.ignore("data.image_key", "data.mm_processor_kwargs*")
    column = given.text("data.image_key")
    result.set("data.image_key", None if column == "images" else column)  # That is found anyway.
    result.set("data.image_args", given.take_below("data.mm_processor_kwargs"))
    if data or column:
        result.note(
            "Prompts with images train on transformers' layers, which have data parallelism "
            "alone. The paths of images start in the folder of their data file."
        )


def _files(given: Overrides, key: str) -> str | list[str] | None:
    files = given.peek(key)
    if isinstance(files, list) and all(isinstance(file, str) for file in files):
        given.take(key)
        return files or None
    path: str | None = given.text(key)
    return path


def _convert_sampling(given: Overrides, result: Conversion) -> None:
    prompt = given.whole(f"{ROLLOUT}.prompt_length", "data.max_prompt_length", default=512)
    response = given.whole(f"{ROLLOUT}.response_length", "data.max_response_length", default=512)
    result.set("data.max_prompt_tokens", prompt)
    result.set("rollout.max_new_tokens", response)
    result.set("rollout.temperature", given.number(f"{ROLLOUT}.temperature"))
    context = given.peek(f"{ROLLOUT}.max_model_len")
    if isinstance(context, int) and context >= prompt + response:
        given.ignore(f"{ROLLOUT}.max_model_len")
    side = given.text("data.truncation", default="error")
    if not given.switch("data.filter_overlong_prompts") and side != "error":
        result.note(f"Prompts over {prompt} tokens are skipped here, and verl would cut them.")

    # verl samples an evaluation at its temperature, whatever do_sample says.
    given.ignore(f"{ROLLOUT}.val_kwargs.do_sample")
    result.set("eval.samples", given.whole(f"{ROLLOUT}.val_kwargs.n"))
    result.set("eval.temperature", given.number(f"{ROLLOUT}.val_kwargs.temperature"))
    result.set("eval.top_p", given.number(f"{ROLLOUT}.val_kwargs.top_p"))


def _mark_tools(given: Overrides, result: Conversion, agents: set[str]) -> None:
    turns, agent = f"{ROLLOUT}.multi_turn", f"{ROLLOUT}.agent"
    switches = [f"{turns}.enable", f"{agent}.default_agent_loop", f"{agent}.agent_loop_config_path"]
    switches += [f"{turns}.interaction_config_path"]
    for section in (turns, "data"):
        switches += [f"{section}.tool_config_path", f"{section}.function_tool_path"]
    for key in switches:
        given.take_if(key, None, False, SINGLE_TURN)
    advice = [text for text, keys in COUNTERPARTS.items() if given.left.keys() & keys]
    cited = given.remove(*switches)
    cited += [f"rows with agent_name={name}" for name in sorted(agents - {SINGLE_TURN})]
    if not cited:
        return given.ignore(f"{turns}.*")
    if len(agents) > 1:
        advice.append("Give each agent_name's rows a source of data.train, with its own env.")
    result.set("env.max_turns", given.whole(f"{turns}.max_assistant_turns"))
    if given.has(f"{turns}.max_tool_response_length"):
        advice.append("env.max_observation_tokens limits a tool's result, and counts tokens.")
    result.mark(
        "verl's tools and multi-turn agent loops are not converted, so this config has one turn "
        f"and no tools. {' '.join(advice) or 'Write them as env.tools, env.fn or env.agent.'}",
        cited + given.remove(f"{turns}.*"),
    )


def inspect_files(files: str | list[str] | None, source_column: object) -> TrainingData | None:
    """Look into local training files. Return None if one cannot be read, or they have no rows."""
    rows, columns = 0, set()
    values: dict[str, set[str]] = {str(source_column): set(), "agent_name": set()}
    for file in [files] if isinstance(files, str) else files or []:
        try:
            path = os.path.abspath(os.path.expanduser(file))  # and so never a URL
            if not os.path.isfile(path):
                return None
            if path.endswith((".jsonl", ".json")):
                table = pj.read_json(path)
                names, count = table.column_names, table.num_rows
            else:
                parquet = pq.ParquetFile(path)
                names, count = parquet.schema_arrow.names, parquet.metadata.num_rows
                table = parquet.read(columns=[name for name in values if name in names])
            for name in values.keys() & names:
                values[name] |= set(map(str, table[name].drop_null().unique().to_pylist()))
        except (OSError, ValueError, pa.ArrowException):
            return None
        rows += count
        columns |= set(names)
    sources = values[str(source_column)]
    return TrainingData(rows, columns, sources, values["agent_name"]) if rows else None
