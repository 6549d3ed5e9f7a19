"""This module turns prompts and observations into token ids. No other tokenises them."""

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from asyncrl.config.task import DataSettings
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.chats import Chat, as_chat, contents_of, with_image_parts, with_text_parts
from asyncrl.tasks.data.prompt_parts import NO_PARTS, PromptParts, describes
from asyncrl.tasks.data.rows import Row

MARK = "\ue000mark\ue000"  # stands for a message, to show what a template puts around it
ENCODING = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
PLAIN_TEXT = "Natalia sold 48 clips in April, and half as many in May.\nWhat is 48 + 24?"
TOOL_GUIDE = (
    "You can call these functions:\n{tools}\nTo call one, write "
    '<tool_call>{{"name": "its name", "arguments": {{"an argument": "its value"}}}}</tool_call>'
)
PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe_gauge",
        "description": "It shows what a template does with a tool.",
        "parameters": {
            "type": "object",
            "properties": {"place": {"type": "string", "description": "Where to measure."}},
            "required": ["place"],
        },
    },
}


def load_renderer(model_files: Path, settings: DataSettings, tools: list[Any]) -> "Renderer":
    from transformers import AutoTokenizer  # takes seconds, and most roles never need it

    return Renderer(AutoTokenizer.from_pretrained(model_files), settings, tools)


class Renderer:
    """A renderer applies the prompt and chat templates of a run, and tokenises the result."""

    def __init__(self, tokenizer: Any, settings: DataSettings, tools: list[Any]) -> None:
        self.tokenizer = tokenizer
        self._settings, self.system_prompt = settings, settings.system_prompt
        self.tools = tools
        self.template = "" if settings.chat_template == "none" else _template_of(tokenizer, tools)
        self._prompt_template = _compile(settings.prompt_template)
        self.template_columns = columns_in(settings.prompt_template)
        if not self.template and (tools or settings.system_prompt):
            raise ConfigError("env.tools and data.system_prompt need a chat template.")
        self._needs_parts = False  # Some vision models' templates skip content that is a string.
        try:
            probe = self._probe()
        except Exception as error:
            raise ConfigError(
                f"The chat template cannot render a user's message: {error}"
            ) from None
        if MARK not in probe:
            raise ConfigError("data.chat_template leaves the user's message out.")
        self._reply_opening = probe.rpartition(MARK)[2].strip()
        added = tokenizer.added_tokens_decoder.values()
        specials = [token.content for token in added if token.special]
        longest_first = sorted(specials, key=len, reverse=True)
        self.special_tokens = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.turn_marks = tuple(token for token in specials if token in probe)
        bos = tokenizer.bos_token_id
        adds_bos = bos is not None and tokenizer("a")["input_ids"][:1] == [bos]
        self._bos = bos if adds_bos or "bos_token" in self.template else None

    def _probe(self) -> str:
        """Render a lone message, in whichever form of content the template takes."""
        if not self.template:
            return MARK
        chat = [{"role": "user", "content": MARK}]
        self._needs_parts = MARK not in self.apply(chat, self.tools)
        return self.apply(chat, self.tools)

    def text(
        self, prompt: str | Chat, row: Row, parts: PromptParts = NO_PARTS, images: int = 0
    ) -> str:
        """Return a row's prompt as the model is to see it, with all templates applied.

        The chat template writes its own mark for each of the row's `images`.
        """
        if isinstance(prompt, str):
            if self.is_templated(prompt):
                if self._settings.system_prompt or self._prompt_template or self.tools:
                    raise ValueError("it is templated already, so nothing can be added to it")
                return prompt
            prompt = self._rewrite(prompt, row)
            if self.is_templated(prompt) or not self.template:
                return prompt
            return self._first_prompt(as_chat(prompt), parts, images)
        if not self.template:
            raise ValueError("it is a chat, and there is no chat template")
        return self._first_prompt(self.rewritten(prompt, row), parts, images)

    def goes_as_it_is(self, prompt: str, row: Row) -> bool:
        """Say whether a text prompt reaches the model without the chat template."""
        if not self.template or self.is_templated(prompt):
            return True
        return self._prompt_template is not None and self.is_templated(self._rewrite(prompt, row))

    def rewritten(self, chat: Chat, row: Row) -> Chat:
        """Return a copy of a chat, with the prompt template applied to its last user message."""
        chat = [dict(message) for message in chat]
        for message in [message for message in chat if message["role"] == "user"][-1:]:
            message["content"] = self._rewrite(message["content"], row)
        return chat

    def after_reply(self) -> str:
        """Return what the template writes to end the model's turn."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
        tools = self.tools if self.tools and self.lists_tools else []
        return self.apply(chat, tools, is_over=True).partition(MARK)[2]

    def encode_prompts(self, texts: list[str]) -> list[list[int]]:
        """Tokenise prompts so that each starts with exactly one BOS, if the model uses one."""
        encoded = self._encode(texts)
        if self._bos is None:
            return encoded
        for tokens in encoded:
            while tokens[:1] == [self._bos]:
                del tokens[0]
        return [[self._bos, *tokens] for tokens in encoded]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokenise as `encode_prompts` does, and also return each token's place in the text."""
        found = self.tokenizer(text, return_offsets_mapping=True, **ENCODING)
        tokens, offsets = found["input_ids"], found["offset_mapping"]
        if self._bos is None:
            return tokens, offsets
        first = next((at for at, token in enumerate(tokens) if token != self._bos), len(tokens))
        return [self._bos, *tokens[first:]], [(0, 0), *offsets[first:]]

    def describe_tokenizer(self) -> list[Any]:
        """Return what decides the prompts' token ids, however the tokenizer's files are written.

        Special tokens count only if the template writes them, since transformers adds its own.
        """
        added = {
            token.content: number
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if not token.special or token.content in self.turn_marks
        }
        vocabulary = self.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
        return [vocabulary, added, self.encode_prompts([PLAIN_TEXT])]

    def encode_observation(self, text: str, limit: int) -> list[int]:
        """Tokenise an observation without its special tokens, cut to `limit` tokens."""
        return self._encode([self.as_plain_text(text, limit)])[0]

    def encode(self, text: str) -> list[int]:
        """Tokenise text as it is, with the special tokens in it and no others."""
        return self._encode([text])[0]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, **ENCODING)["input_ids"]

    def as_plain_text(self, text: str, limit: int) -> str:
        """Cut text to `limit` tokens, and remove special tokens, which could end a turn."""
        text = self.without_special_tokens(text[: 64 * limit])
        tokens = self._encode([text])[0]
        return text if len(tokens) <= limit else self.tokenizer.decode(tokens[:limit])

    def without_special_tokens(self, text: str) -> str:
        """Remove special tokens, also those that removing others makes, and lone surrogates."""
        text, removed = text.encode(errors="replace").decode(), 1
        while removed:
            text, removed = self.special_tokens.subn("", text)
        return text

    def is_templated(self, text: str) -> bool:
        text = text.strip()
        opens_a_reply = bool(self._reply_opening) and text.endswith(self._reply_opening)
        return opens_a_reply or text.startswith(self.turn_marks)

    def _rewrite(self, content: str, row: Row) -> str:
        if self._prompt_template is None:
            return content
        return self._prompt_template.render(row | {"content": content})

    def _first_prompt(self, chat: Chat, parts: PromptParts, images: int) -> str:
        chat, tools = self.opened(chat, parts)
        return self.apply(with_image_parts(chat, images) if images else chat, tools)

    def opened(self, chat: Chat, parts: PromptParts) -> tuple[Chat, list[Any]]:
        """Return a chat with its system message, and the tools that the template is to list."""
        said = "\n".join(contents_of(chat))
        system = self._settings.system_prompt
        if parts.system and parts.system.strip() not in said:
            system = parts.system
        if chat[0]["role"] == "system":
            system, chat = chat[0]["content"], chat[1:]
        own = [] if describes(system or "", parts.tools) else parts.tools
        names = set(map(_name_of, self.tools))
        tools = self.tools + [tool for tool in own if _name_of(tool) not in names]
        if tools and not self.lists_tools:
            system, tools = with_tool_guide(system, tools), []
        opening = [] if system is None else [{"role": "system", "content": system}]
        return opening + chat, tools

    @functools.cached_property
    def lists_tools(self) -> bool:
        """The template itself tells the model about the tools that it is given."""
        tools = self.tools or [PROBE_TOOL]
        with contextlib.suppress(Exception):
            return _name_of(tools[0]) in self.apply([{"role": "user", "content": "?"}], tools)
        return False

    def apply(self, chat: Chat, tools: list[Any], is_over: bool = False) -> str:
        """Render a chat. Unless it is over, the model's turn is opened, or its last one goes on."""
        is_begun = chat[-1]["role"] == "assistant"
        return self._apply(chat, tools, not is_begun and not is_over, is_begun and not is_over)

    def before_reply(self, chat: Chat, tools: list[Any]) -> str:
        """Render a chat and open a new turn of the model, even if the last one is its own."""
        return self._apply(chat, tools, opens_turn=True, goes_on=False)

    def _apply(self, chat: Chat, tools: list[Any], opens_turn: bool, goes_on: bool) -> str:
        return self.tokenizer.apply_chat_template(
            with_text_parts(chat) if self._needs_parts else chat,
            tools=tools or None,
            add_generation_prompt=opens_turn,
            continue_final_message=goes_on,
            tokenize=False,
            **self._settings.chat_template_args,
        )


def with_tool_guide(system: str | None, tools: list[Any]) -> str:
    """Return the system message that explains tools, for a template that does not list them."""
    listed = "\n".join(json.dumps(tool["function"]) for tool in tools)
    return "\n\n".join(filter(None, [system, TOOL_GUIDE.format(tools=listed)]))


def _name_of(tool: dict[str, Any]) -> str:
    return tool["function"]["name"]


def _template_of(tokenizer: Any, tools: list[Any]) -> str:
    return tokenizer.get_chat_template(tools=tools or None) if tokenizer.chat_template else ""


def columns_in(template: str | None) -> list[str]:
    """List the columns that a valid prompt template reads."""
    names = jinja2.meta.find_undeclared_variables(jinja2.Environment().parse(template or ""))
    return sorted(names - {"content"})


def _compile(template: str | None) -> jinja2.Template | None:
    if template is None:
        return None
    try:
        return ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(template)
    except jinja2.TemplateError as error:
        raise ConfigError(f"data.prompt_template is not valid Jinja: {error}") from None
