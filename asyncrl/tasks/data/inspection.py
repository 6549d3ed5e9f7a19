"""This module refuses a row that cannot be trained on as it was meant, and notes doubtful ones."""

import json
import re
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.tasks.data.chats import IMAGE_MARK, Chat, contents_of
from asyncrl.tasks.data.columns import (
    CHAT_NAMES,
    FIRST_RULES,
    Columns,
    ColumnUse,
    answer_text,
    check_equal_answers,
    plain_name,
    prompt_of,
    value_at,
)
from asyncrl.tasks.data.prompt_parts import as_tools, describes, part_columns, texts_in
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row
from asyncrl.tasks.data.source_images import SourceImages

# These open a turn in the templates of Qwen, Llama, Mistral, Gemma and DeepSeek.
USUAL_TURN_MARKS = (
    *("<|im_start|>", "<|start_header_id|>", "[INST]", "<start_of_turn>"),
    "<\N{FULLWIDTH VERTICAL LINE}User\N{FULLWIDTH VERTICAL LINE}>",
)


class Inspector:
    """An inspector sees every row of one source. It warns of each kind of doubt only once."""

    def __init__(
        self, columns: Columns, use: ColumnUse, renderer: Renderer, images: SourceImages | None
    ) -> None:
        self._images = images  # A model without a vision tower has none.
        self.warnings: dict[str, str] = {}  # by kind
        self._columns, self._use, self._renderer = columns, use, renderer
        self._marks = re.compile(
            "|".join(map(re.escape, (*USUAL_TURN_MARKS, *renderer.turn_marks)))
        )

    def checked(self, row: Row, where: str) -> tuple[str | Chat, Any]:
        """Return the row's prompt and answer. A row with no prompt stands for one as a whole."""
        answer = self._checked_answer(row, where)
        if self._columns.prompt is None:
            self._check_parts(row, where, "")
            return json.dumps(row, default=str), answer
        try:
            prompt = prompt_of(row, self._columns)
        except ValueError as error:
            raise ConfigError(f"{where}: {self._columns.prompt} {error}.") from None
        ends_with_reply = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
        if ends_with_reply and self._is_finished_chat(self._columns.prompt):
            raise ConfigError(
                f"{where}: {self._columns.prompt} ends with the assistant's reply. Remove that, or "
                "if the model is to continue it, name the column prompt."
            )
        self.check_prompt(row, where, prompt)
        return prompt, answer

    def check_prompt(self, row: Row, where: str, prompt: str | Chat) -> None:
        """Check that the row's further columns reach the model, and that it is templated once."""
        self._check_parts(row, where, prompt)
        self._note_turn_marks(where, prompt)

    def check_text_row(self, prompt: str | Chat, where: str) -> None:
        """Check that a vision model's row without images does not speak as if it had some."""
        assert self._images is not None
        said, placeholder = "\n".join(contents_of(prompt)), self._images.layouts.placeholder
        if placeholder not in said and IMAGE_MARK not in said:
            return
        mark = IMAGE_MARK if IMAGE_MARK in said and placeholder not in said else placeholder
        text = (
            f"{where}: {self._columns.prompt} has {mark}, which stands for an image, and the row "
            "has no image. data.image_key names the column of the images."
        )
        if mark == placeholder or self._images.columns:
            raise ConfigError(text)
        if not self._use.ignored:
            self.warnings.setdefault("images", text)

    def _is_finished_chat(self, column: str) -> bool:
        """Return whether a column's name says that its last reply is the answer, and no prefill."""
        if self._columns.rules == FIRST_RULES:
            return column == "messages"
        return plain_name(column) in map(plain_name, CHAT_NAMES)

    def _checked_answer(self, row: Row, where: str) -> Any:
        column = self._columns.answer
        answer = value_at(row, column)
        is_blank = (
            answer is None or answer != answer or (type(answer) is str and not answer.strip())
        )
        is_empty = answer == [] and self._columns.rules != FIRST_RULES
        if (is_blank or is_empty) and "answer" in self._use.needed:
            raise ConfigError(f"{where}: {column} is missing or empty.")
        check_equal_answers(row, where, self._columns)
        final = row.get("final_answer") if column and "answer" not in self.warnings else None
        if final and answer_text(final) != answer_text(answer):
            self.warnings["answer"] = (
                f"{where}: the answer is taken from {column}, which differs from final_answer. "
                "data.answer_key chooses between them."
            )
        return answer

    def _check_parts(self, row: Row, where: str, prompt: str | Chat) -> None:
        for name, kind in part_columns(row, self._columns).items():
            if name in self._use.read or name in self.warnings:
                continue
            if self._images and name in self._images.columns:
                continue
            if (reason := self._why_unused(row[name], kind, prompt)) is None:
                continue
            text = (
                f"{where}: the column {name} would not reach the model, because {reason}. To "
                f"train without it, set data.ignore_columns=[{name}]."
            )
            if kind != "text" and self._columns.rules != FIRST_RULES:
                raise ConfigError(text)
            self.warnings[name] = text

    def _why_unused(self, value: Any, kind: str, prompt: str | Chat) -> str | None:
        """Return why a part of the prompt does not get into it, or None if it does."""
        if kind == "media":
            return "asyncrl takes no video or audio"
        if kind == "image":
            has_tower = self._images is not None
            return "data.image_key names another" if has_tower else "the model has no vision tower"
        if self._columns.prompt is None:
            return None if kind == "text" else "the environment makes the prompt, and ignores it"
        said = "\n".join(contents_of(prompt))
        if kind == "text":
            is_said = all(text in said for text in texts_in(value))
            return None if is_said else "no data.prompt_template puts it into the prompt"
        tools = as_tools(value) if kind == "tools" else []
        if tools is None:
            return "it does not hold the JSON schemas of tools"
        if describes(said, tools) if tools else value.strip() in said:
            return None
        if self._columns.rules == FIRST_RULES:
            return "this run started without it"
        if not self._renderer.template:
            return "there is no chat template"
        if isinstance(prompt, str) and self._renderer.is_templated(prompt):
            return "the prompt is templated already"
        has_own = kind == "system" and isinstance(prompt, list) and prompt[0]["role"] == "system"
        return "the chat has a system message of its own" if has_own else None

    def _note_turn_marks(self, where: str, prompt: str | Chat) -> None:
        if "marks" in self.warnings or not self._renderer.template:
            return
        mark = next(filter(None, map(self._marks.search, contents_of(prompt))), None)
        if mark and not (isinstance(prompt, str) and self._renderer.is_templated(prompt)):
            self.warnings["marks"] = (
                f"{where}: the prompt is templated twice, because its text has {mark[0]} and goes "
                "into the chat template too. Take the marks out. Or give the templated text alone "
                "as the prompt, in place of a chat, with data.chat_template=none."
            )
