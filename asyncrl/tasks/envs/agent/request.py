"""This module reads a request for a chat completion, and sorts out what training cannot honour."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from asyncrl.tasks.data.chats import Chat

# A request that sets one of these to its value here asks for nothing that training does not do.
NEUTRAL = {
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
BOOKKEEPING = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# An agent that sets one of these would misread a reply that was made without it.
UNSUPPORTED = ("logprobs", "top_logprobs", "functions", "function_call", "audio")


class ApiError(Exception):
    """The endpoint answers with this error, in OpenAI's form."""

    def __init__(
        self, message: str, code: str, status: int = 400, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.status, self.param = code, status, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


class _CalledFunction(BaseModel):
    name: str
    arguments: str = "{}"


class _Call(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Part(BaseModel):
    type: str
    text: str = ""


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class CompletionRequest(BaseModel):
    """These are the fields of a request that the endpoint honours. All others are extras."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None
    n: int | None = Field(None, ge=1, le=128)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    def chat(self) -> Chat:
        """Return the messages, each with its content as one text and without empty fields."""
        chat = []
        for message in self.messages:
            content = message.content or ""
            text = content if isinstance(content, str) else "".join(x.text for x in content)
            others = message.model_dump(exclude={"content"})
            chat.append({key: value for key, value in others.items() if value} | {"content": text})
        return chat

    def overruled(self) -> list[str]:
        """Name the request's settings that sampling does not follow."""
        extras = {name: x for name, x in (self.model_extra or {}).items() if x is not None}
        names = [name for name, value in extras.items() if value != NEUTRAL.get(name)]
        names += [] if self.tool_choice in (None, "auto", "none") else ["tool_choice"]
        return [name for name in names if name not in BOOKKEEPING + UNSUPPORTED]


def read_request(body: bytes) -> CompletionRequest:
    """Parse a request's body, or raise the `ApiError` that says what is wrong with it."""
    try:
        request = CompletionRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))
        message = f"{param or 'The request'} is not valid: {first['msg']}."
        raise ApiError(message, "invalid_value", param=param or None) from None
    for name in UNSUPPORTED:
        if (request.model_extra or {}).get(name):
            raise ApiError(f"asyncrl does not support {name}.", "unsupported_parameter", param=name)
    parts = [x for each in request.messages if isinstance(each.content, list) for x in each.content]
    if others := [part.type for part in parts if part.type != "text"]:
        message = f"An agent's messages can hold only text, and one has a part of type {others[0]}."
        raise ApiError(message, "unsupported_value", param="messages")
    for function in (tool.get("function") for tool in request.tools or []):
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            message = "Each of the tools must have a function with a name."
            raise ApiError(message, "invalid_value", param="tools")
    return request
