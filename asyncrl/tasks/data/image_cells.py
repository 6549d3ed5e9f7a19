"""This module finds a row's images, in a column or among a chat's parts, and reads their bytes."""

import base64
import binascii
import contextlib
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from asyncrl.tasks.data.chats import IMAGE_MARK, IMAGE_PARTS, STORED_CHAT, as_messages, parse_stored
from asyncrl.tasks.data.image_files import MAX_IMAGE_BYTES, BadImage

# An image's mapping holds the image under the first of these keys that has a value.
SOURCE_KEYS = ("bytes", "base64", "image", "image_url", "url", "path")
OWN_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
# The files of the accepted formats start like this in base64.
BASE64_IMAGE = re.compile(r"(iVBOR|/9j/|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/\s]{40,}={0,2}\s*")
DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
FILE_URL = re.compile(r"file:(//(localhost(?=/))?)?", re.IGNORECASE)
REMOTE_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


def images_in_cell(value: Any) -> list[Any]:
    """List the images of a column's cell, which holds none, one or a list of them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):  # A file's name may start like that too.
            value = parse_stored(value, "a list")
    if isinstance(value, dict) and value and all(isinstance(x, list) for x in value.values()):
        value = as_messages(value)
    listed = value if isinstance(value, list) else [value]
    return [each for each in listed if _source_of(each) or _is_empty_file(each)]


def with_marks(prompt: Any) -> tuple[Any, list[Any]]:
    """Return a prompt's cell with a mark in place of each image part, and what each mark is for.

    The list has the part's own image, or None for a mark that takes one from the row's column.
    """
    chat = prompt
    if isinstance(prompt, str) and STORED_CHAT.match(prompt):
        with contextlib.suppress(ValueError):  # That is reported when the prompt is read.
            chat = parse_stored(prompt, "a chat")
    chat = as_messages(chat)
    if not isinstance(chat, list) or not any(map(_is_image, _parts_in(chat))):
        return prompt, []
    marks: list[Any] = []
    for part in _parts_in(chat):
        if _is_image(part):
            marks.append(part if _source_of(part) else None)
        elif isinstance(part, dict):
            marks += [None] * str(part.get("text")).count(IMAGE_MARK)
    return list(map(_message_with_marks, chat)), marks


def read_image(image: Any, folder: Path) -> tuple[bytes, str | None]:
    """Return an image's bytes, and its path as the row gives it. Paths start in `folder`."""
    if isinstance(image, dict) and (own := [key for key in OWN_OPTIONS if image.get(key)]):
        raise BadImage(f"has its own {own[0]}. Remove that, and set data.image_args for all images")
    source = _source_of(image)
    if not source:
        raise BadImage("has no bytes")
    if isinstance(source, bytes):
        return source, None
    if not isinstance(source, str):
        raise BadImage(f"must be bytes, base64, a path, or a mapping with {', '.join(SOURCE_KEYS)}")
    if (url := DATA_URL.match(source)) or BASE64_IMAGE.fullmatch(source):
        try:
            return base64.b64decode(source[url.end() if url else 0 :] + "=="), None
        except (binascii.Error, ValueError):
            raise BadImage("is not valid base64") from None
    if url := FILE_URL.match(source):
        return _read_file(folder, unquote(source[url.end() :])), source
    if REMOTE_URL.match(source):
        raise BadImage(
            f"is the URL {source[:200]}, and asyncrl downloads no images. Give a path instead"
        )
    return _read_file(folder, source), source


def _source_of(image: Any) -> Any:
    """Return an image's bytes or text, or a false value if the cell or the part holds no image."""
    if isinstance(image, str):
        return image.strip()
    if not isinstance(image, dict):
        return image if image == image else None  # pandas writes NaN for an empty cell.
    found = next(filter(None, (_source_of(image.get(key)) for key in SOURCE_KEYS)), None)
    has_more = any(value for key, value in image.items() if key not in (*SOURCE_KEYS, "type"))
    is_bare_part = image.get("type") in IMAGE_PARTS and not image.get("source")
    return found or (image if has_more and not is_bare_part else None)


def _is_empty_file(image: Any) -> bool:
    return (image.get("bytes") if isinstance(image, dict) else image) == b""


def _read_file(folder: Path, name: str) -> bytes:
    try:
        path = folder / Path(name).expanduser()
        if not path.exists() and "\\" in name:  # The data may have been written on Windows.
            path = folder / name.replace("\\", "/")
        if not path.is_file():
            raise BadImage(f"is missing: there is no file {str(path)[:300]}")
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadImage(f"cannot be read from {name[:200]}: {reason}") from None


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _parts_in(chat: list[Any]) -> list[Any]:
    contents = [message.get("content") for message in chat if isinstance(message, dict)]
    return [part for x in contents for part in (x if isinstance(x, list) else [{"text": x}])]


def _message_with_marks(message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return message
    mark = {"type": "text", "text": IMAGE_MARK}
    return message | {"content": [mark if _is_image(x) else x for x in message["content"]]}
