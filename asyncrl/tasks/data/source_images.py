"""This module takes the images out of a source's rows, so that rows travel without their bytes."""

import functools
import os
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash

from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.models.images import image_name, image_path
from asyncrl.models.processor import ImageLayouts
from asyncrl.tasks.data.chats import IMAGE_MARK
from asyncrl.tasks.data.columns import Columns, find_column, value_at, with_value
from asyncrl.tasks.data.files import folder_of
from asyncrl.tasks.data.image_cells import images_in_cell, read_image, with_marks
from asyncrl.tasks.data.image_files import BadImage, as_plain_image
from asyncrl.tasks.data.prompt_parts import image_columns
from asyncrl.tasks.data.rows import Row
from asyncrl.trajectory import Image


class SpooledImage(NamedTuple):
    """This record says where a checked image lies in the spool, and what stands for it."""

    image: Image
    text: str  # It replaces the chat template's mark, and has the image's placeholders.
    start: int
    size: int


class SourceImages:
    """This class checks each of one source's images once, and keeps it in a temporary file."""

    def __init__(self, source: DataSource, layouts: ImageLayouts) -> None:
        self.layouts, self._key, self._folder = layouts, source.image_key, folder_of(source.path)
        self.by_row: dict[int, tuple[SpooledImage, ...]] = {}  # Rows without images are left out.
        self.columns: set[str] = set()  # Images are taken from these, in the rows so far.
        self._by_key: dict[int, SpooledImage] = {}

    def take_from(self, row: Row, number: int, where: str, columns: Columns) -> Row:
        """Keep a row's images, and return the row with marks and names in their place."""
        column = self._column_of(row, where, columns)
        listed = images_in_cell(value_at(row, column))
        prompt, marks = with_marks(value_at(row, columns.prompt))
        if not listed and not marks:
            return row
        if columns.prompt is None:
            raise ConfigError(
                f"{where}: images need a prompt in their row, and here the environment makes the "
                f"prompt. Set data.prompt_key, or data.ignore_columns=[{column}]."
            )
        if marks and marks.count(None) != len(listed):
            raise ConfigError(
                f"{where}: {columns.prompt} has {marks.count(None)} {IMAGE_MARK} marks or image "
                f"parts without an image of their own, and the row has {len(listed)} images for "
                "them."
            )
        self.layouts.check()
        rest = iter(listed)
        images = [own or next(rest) for own in marks] or listed
        try:
            kept = [self._keep(x, f"{where}: image {at + 1}") for at, x in enumerate(images)]
        except ConfigError as error:
            if self._by_key or self._key or marks:
                raise
            # No image has been read yet, so the column may mean something else, as a container.
            advice = f"If {column} is not for the model, set data.ignore_columns=[{column}]."
            raise ConfigError(f"{error} {advice}") from None
        self.by_row[number] = tuple(spooled for spooled, _ in kept)
        if column and listed:
            names = [name for at, (_, name) in enumerate(kept) if not (marks and marks[at])]
            is_one = len(names) == 1 and not isinstance(value_at(row, column), list)
            row = with_value(row, column, names[0] if is_one else names)
        return with_value(row, columns.prompt, prompt) if marks else row

    def expanded(self, text: str, number: int) -> str:
        """Put each of a row's images' placeholders where the chat template has marked it."""
        images = self.by_row[number]
        pieces = text.split(self.layouts.mark)
        if len(pieces) - 1 > len(images):
            raise ValueError(f"its text spells {self.layouts.mark}, which stands for an image")
        if len(pieces) - 1 < len(images):
            raise ValueError(
                f"it has {len(images)} images, and with the chat template applied it has "
                f"{self.layouts.mark} only {len(pieces) - 1} times"
            )
        return pieces[0] + "".join(x.text + y for x, y in zip(images, pieces[1:], strict=True))

    def save(self, folder: Path) -> None:
        """Write the images that the folder lacks, and mend any that a crash left incomplete."""
        if not self._by_key:
            return
        folder.mkdir(exist_ok=True)
        with self._spool as spool:
            spool.flush()
            for key, spooled in self._by_key.items():
                content = os.pread(spool.fileno(), spooled.size, spooled.start)
                path = image_path(folder, key)
                if not path.exists() or path.read_bytes() != content:
                    path.write_bytes(content)

    @functools.cached_property
    def _spool(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _column_of(self, row: Row, where: str, columns: Columns) -> str | None:
        found = find_column(row, self._key) if self._key else image_columns(row, columns)
        filled = [name for name in found if images_in_cell(value_at(row, name))]
        if len(filled) > 1:
            raise ConfigError(
                f"{where}: {' and '.join(filled)} could each hold the images. List all but one of "
                "them in data.ignore_columns."
            )
        self.columns.update(found)
        return next(iter(filled), None)

    def _keep(self, image: Any, which: str) -> tuple[SpooledImage, str]:
        """Return an image's record, and its own path or else its name in the run's folder."""
        path = None
        try:
            content, path = read_image(image, self._folder)
            key = xxhash.xxh3_64_intdigest(content) >> 1 or 1
            if key not in self._by_key:
                self._by_key[key] = self._spooled(key, content)
        except BadImage as error:
            raise ConfigError(f"{which}{f', {path},' if path else ''} {error}.") from None
        return self._by_key[key], path or image_name(key)

    def _spooled(self, key: int, content: bytes) -> SpooledImage:
        plain = as_plain_image(content)
        try:
            text = self.layouts.text_for(plain.width, plain.height)
        except Exception as error:
            size = f"{plain.width} by {plain.height} pixels"
            raise BadImage(f"has {size}, which the model's processor refuses: {error}") from None
        image, start = Image(key, text.count(self.layouts.placeholder)), self._spool.tell()
        return SpooledImage(image, text, start, self._spool.write(plain.content))
