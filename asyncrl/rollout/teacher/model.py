"""This module computes a teacher's log-probabilities with transformers, on packs of sequences."""

from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from asyncrl.models.architecture import PACKED
from asyncrl.models.config_file import class_name_of
from asyncrl.models.general.attention import follow_packs_in_linear_attention
from asyncrl.models.general.forward import HeadTap, hidden_states
from asyncrl.models.packing.attention import layout_of
from asyncrl.models.packing.pack import pack, split
from asyncrl.role import TeacherFacts

PACK_TOKENS = {"cpu": 1024, "cuda": 8192}
LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}


class ScoredSequence(NamedTuple):
    tokens: np.ndarray  # the prompt and the response
    prompt_length: int


class TeacherModel:
    """The model computes a shared prefix once, and makes logits only for the responses' tokens."""

    def __init__(self, facts: TeacherFacts, device: str, dtype: str) -> None:
        self._device, self._is_packed = torch.device(device), facts.attention == PACKED
        self._shares_prefixes = self._is_packed and facts.shares_prefixes
        self._module = _load(facts, getattr(torch, dtype)).to(self._device)
        self._tap = HeadTap(self._module)
        self._rows_at_once = max(1, LOGITS_AT_ONCE[device] // facts.vocab_size)

    @torch.inference_mode()
    def score_one_pack(self, sequences: list[ScoredSequence]) -> dict[int, list[float]]:
        """Score the first sequence and those that fit beside it. Return their values by index."""
        inputs = [sequence.tokens[:-1] for sequence in sequences]
        packs = split(inputs, PACK_TOKENS[self._device.type], self._shares_prefixes)
        chosen = next(indices for indices in packs if 0 in indices)
        packed = pack([inputs[index] for index in chosen], self._shares_prefixes)
        layout = layout_of(packed, self._device) if self._is_packed else None
        hidden = hidden_states(self._module, self._tap, packed, layout)

        places, targets = [], []
        for index, path in zip(chosen, packed.paths, strict=True):
            tokens, prompt_length = sequences[index]
            places.append(path[prompt_length - 1 :])
            targets.append(tokens[prompt_length:])
        pieces = zip(self._in_pieces(places), self._in_pieces(targets), strict=True)
        values = torch.cat([self._logprobs(hidden[rows], ids) for rows, ids in pieces]).cpu()
        by_sequence = values.split([len(each) for each in targets])
        return {index: each.tolist() for index, each in zip(chosen, by_sequence, strict=True)}

    def _in_pieces(self, arrays: list[np.ndarray]) -> tuple[Tensor, ...]:
        joined = torch.from_numpy(np.concatenate(arrays).astype(np.int64))
        return joined.to(self._device).split(self._rows_at_once)

    def _logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self._module.get_output_embeddings()(hidden).float()
        return self._tap.as_the_model_does(logits).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def _load(facts: TeacherFacts, dtype: torch.dtype) -> Any:
    hf_config = transformers.AutoConfig.from_pretrained(facts.folder, trust_remote_code=False)
    attention: str | dict[str, str] = facts.attention
    if attention == PACKED and "text_config" in hf_config.sub_configs:
        attention = {"text_config": PACKED}
    kind = getattr(transformers, class_name_of(hf_config))
    module = kind.from_pretrained(facts.folder, dtype=dtype, attn_implementation=attention)
    if facts.attention == PACKED:
        follow_packs_in_linear_attention(module)
    return module.eval()
