"""A dialogue table reads a prepared source of supervised data as finished trajectories."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from asyncrl.tasks.data.dialogues import Dialogue
from asyncrl.tasks.data.loss_masks import LossMasker, MaskedSequence
from asyncrl.tasks.data.table import BadPrompt, SavedTable
from asyncrl.trajectory import Ints, Prompt, Trajectory

SIZE_BYTES = 8  # At an entry's `tokens_start`, the size of its encoded sequences comes first.


def read_dialogue(file: IO[bytes], entry: np.void) -> Dialogue:
    content = os.pread(file.fileno(), entry["size"], entry["start"])
    return msgspec.json.decode(content, type=Dialogue)


def read_sequences(file: IO[bytes], entry: np.void) -> list[MaskedSequence]:
    """Read the sequences of a row that has been tokenised."""
    size = int.from_bytes(os.pread(file.fileno(), SIZE_BYTES, entry["tokens_start"]))
    content = os.pread(file.fileno(), size, entry["tokens_start"] + SIZE_BYTES)
    return msgspec.msgpack.decode(content, type=list[MaskedSequence])


class DialogueTable(SavedTable):
    """A table tokenises the rows that are not yet, with the masker that it gets when needed."""

    def __init__(
        self, stem: Path, limit: int, get_masker: Callable[[], LossMasker] | None = None
    ) -> None:
        super().__init__(stem, limit)
        self._masker = get_masker() if get_masker and self._has_untokenised else None

    def __getitem__(self, place: int) -> tuple[Prompt, Trajectory]:
        """Return the tokens before the first turn, and the rest. Raise `BadPrompt` if unusable."""
        entry, info = self._index[place], self.info
        prompt = Prompt(info.label, int(entry["row"]), Ints(), "", source_number=info.number)
        is_tokenised = entry["tokens"] >= 0
        sequences = read_sequences(self._file, entry) if is_tokenised else self._new(prompt, entry)
        self._check_length(prompt, max(len(x.tokens) for x in sequences))
        first, *further = map(_as_trajectory, sequences)
        prompt.tokens.extend(first.prompt or ())
        first.prompt, first.further = None, further
        first.turns = sum(len(sequence.trained) for sequence in sequences)
        return prompt, first

    def _new(self, prompt: Prompt, entry: np.void) -> list[MaskedSequence]:
        assert self._masker is not None
        dialogue = read_dialogue(self._file, entry)
        try:
            return self._masker.sequences_of(dialogue)
        except Exception as error:  # A chat template may raise anything.
            raise BadPrompt(prompt, "bad_prompt", f"It cannot be rendered: {error}") from None


def _as_trajectory(sequence: MaskedSequence) -> Trajectory:
    """What lies between two turns is an observation, as a tool's result is in an episode."""
    tokens, done = sequence.tokens, sequence.trained[0][0]
    trajectory = Trajectory(prompt=Ints(tokens[:done]), finish="stop", advantage=1.0)
    for start, end in sequence.trained:
        if start > done:
            trajectory.extend(tokens[done:start], [0.0] * (start - done), 0, observed=True)
        trajectory.extend(tokens[start:end], [0.0] * (end - start), 0)
        done = end
    return trajectory
