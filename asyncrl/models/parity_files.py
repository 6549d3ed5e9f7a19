"""The driver leaves a miniature with transformers' results in a folder, for the learner."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from asyncrl.config import Config
from asyncrl.models.architecture import GENERAL, Architecture, architecture_of

CASE_FILE = "case.json"
FLOAT32_TOLERANCE = 1e-4
ROUNDING_MARGIN = 5  # In 16 bits, the learner may be off by so many times what transformers is.


class ParityCase(msgspec.Struct):
    model: Architecture  # This is the miniature's. Its weights are in the same folder.
    sequences: list[list[int]]
    logprobs: list[list[float]]  # of each sequence's tokens but the first
    tolerance: float  # The learner's may differ from them by this much on average.


def write_case(miniature: Any, model: Architecture, config: Config, folder: Path) -> None:
    """Write the miniature of this model, with its log-probabilities for a few sequences."""
    import torch

    from asyncrl.models.general.describe import describe
    from asyncrl.models.miniature import rebuilt, save_weights
    from asyncrl.models.parity import own_logprobs, parity_sequences

    if model.family == GENERAL:
        small = describe(miniature.config)
        small.details["attention"] = model.details["attention"]
    else:
        small = architecture_of(miniature.config)
    sequences = parity_sequences(small.vocab_size)
    logprobs = [own_logprobs(miniature, tokens).tolist() for tokens in sequences]
    tolerance = FLOAT32_TOLERANCE
    if config.run.device != "cpu" or config.learner.dtype != "float32":
        # A GPU may round even float32 products to 10 bits, so bfloat16 stands for that too.
        rounded = rebuilt(miniature, torch.bfloat16, "eager")
        errors = np.concatenate(
            [own_logprobs(rounded, x).tolist() for x in sequences]
        ) - np.concatenate(logprobs)
        tolerance = ROUNDING_MARGIN * float(np.abs(errors).mean())
    folder.mkdir()
    save_weights(miniature, folder)
    case = ParityCase(small, [tokens.tolist() for tokens in sequences], logprobs, tolerance)
    (folder / CASE_FILE).write_bytes(msgspec.json.encode(case))


def read_case(folder: Path) -> ParityCase:
    return msgspec.json.decode((folder / CASE_FILE).read_bytes(), type=ParityCase)
