"""The driver leaves a miniature with transformers' results in a folder, for the learner."""

from pathlib import Path
from typing import Any

import msgspec

from asyncrl.models.architecture import GENERAL, Architecture, architecture_of

CASE_FILE = "case.json"


class ParityCase(msgspec.Struct):
    model: Architecture  # This is the miniature's. Its weights are in the same folder.
    sequences: list[list[int]]
    logprobs: list[list[float]]  # of each sequence's tokens but the first


def write_case(miniature: Any, model: Architecture, folder: Path) -> None:
    """Write the miniature of this model, with its log-probabilities for a few sequences."""
    from asyncrl.models.general.describe import describe
    from asyncrl.models.miniature import save_weights
    from asyncrl.models.parity import own_logprobs, parity_sequences

    if model.family == GENERAL:
        small = describe(miniature.config)
        small.details["attention"] = model.details["attention"]
    else:
        small = architecture_of(miniature.config)
    sequences = parity_sequences(small.vocab_size)
    logprobs = [own_logprobs(miniature, tokens).tolist() for tokens in sequences]
    folder.mkdir()
    save_weights(miniature, folder)
    case = ParityCase(small, [tokens.tolist() for tokens in sequences], logprobs)
    (folder / CASE_FILE).write_bytes(msgspec.json.encode(case))


def read_case(folder: Path) -> ParityCase:
    return msgspec.json.decode((folder / CASE_FILE).read_bytes(), type=ParityCase)
