"""Records that a run takes back are kept in a folder under `rolled_back/`, and never erased."""

import itertools
import os
import shutil
import time
from pathlib import Path

from asyncrl.records.files import move_file, sync, write_atomically
from asyncrl.records.folder import RunFolder


class RolledBack:
    """This is one such folder, which is made only once there is something to keep in it.

    Each file has the same place in it as in the run's folder. A method that is cut off may leave
    a record in both folders, but never in neither.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.path: Path | None = None

    def place_for(self, original: Path) -> Path:
        """Return where something in the run's folder is kept, and make the folders above that."""
        if self.path is None:
            now = time.strftime("%Y%m%d-%H%M%S")
            names = itertools.chain([now], (f"{now}-{number}" for number in itertools.count(2)))
            paths = (self._folder.rolled_back / name for name in names)
            self.path = next(path for path in paths if not path.exists())
        place = self.path / original.relative_to(self._folder.root)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def move(self, file: Path) -> None:
        move_file(file, self.place_for(file))

    def copy(self, file: Path) -> None:
        write_atomically(self.place_for(file), file.read_bytes())

    def cut(self, file: Path, size: int) -> None:
        """Move what follows a file's first `size` bytes."""
        if file.stat().st_size <= size:
            return
        place = self.place_for(file)
        with file.open("rb") as whole, place.open("wb") as tail:
            whole.seek(size)
            shutil.copyfileobj(whole, tail)
        sync(place)
        os.truncate(file, size)
