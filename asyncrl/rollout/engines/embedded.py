"""The embedded engine runs a transformers model inside the rollouter's process."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from asyncrl.config import Config
from asyncrl.models.architecture import embedding_name, family_of
from asyncrl.models.fast_paths import try_fast_paths, warnings_about
from asyncrl.models.folder import weight_files
from asyncrl.models.packing.pack import pack, split
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.cpu_linear import pack_linears
from asyncrl.rollout.engines.interface import Output, Request
from asyncrl.rollout.engines.kv_cache import Attend, KVCache, cache_trial
from asyncrl.rollout.engines.sampler import draw, keep_nucleus, seeded_uniform
from asyncrl.weights.collective_receiver import PendingBroadcast

PREFILL_TOKENS = 4096

IdenticalRequests = list[Request]  # requests with the same tokens so far share a row of the batch


def _cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query, key, value), None


AttentionInterface.register("asyncrl", _cached_attention)


class EmbeddedEngine:
    """This `Engine` batches continuously: each poll is one prefill or one decode step."""

    def __init__(self, config: Config, model: ModelFacts, model_files: Path, seed: int) -> None:
        self._device = torch.device(config.run.device)
        dtype = getattr(torch, config.rollout.dtype)
        with no_init_weights(), self._device:
            self._model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(model_files), dtype=dtype, attn_implementation="asyncrl"
            )
        self._model.tie_weights()
        self._model.eval().requires_grad_(False)
        self._packed = pack_linears(self._model)
        self._embedding = embedding_name(model.architecture)
        self._shares_prefixes = family_of(model.architecture).shares_prefixes
        if model.architecture.tied_embeddings and "lm_head.weight" in self._packed:
            self._packed[self._embedding] = self._packed.pop("lm_head.weight")
        trial = functools.partial(cache_trial, model.architecture, dtype)
        problems = try_fast_paths(config, {} if dtype == torch.float32 else {"attention": trial})
        self.warnings = warnings_about(problems, "the embedded engine")
        flash = problems == {"attention": None}
        self._cache = KVCache(model.architecture, dtype, self._device, flash)
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._stop_tokens = set(model.stop_tokens)
        self._keeps_cache = config.weights.cache == "keep"
        self._version = -1
        self._waiting: list[Request] = []
        self._rows: list[IdenticalRequests] = []  # the requests in each row of the cache

    def load(self, weights: Path | PendingBroadcast, version: int) -> None:
        assert isinstance(weights, Path)
        for file in weight_files(weights):
            for name, tensor in load_file(file).items():
                if name in self._packed:
                    self._packed[name].load(tensor)
                if name not in self._packed or name == self._embedding:
                    self._place_of(name).copy_(tensor)
        self._version = version
        if not self._keeps_cache:
            self._waiting, self._rows = [*itertools.chain(*self._rows), *self._waiting], []

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    @torch.inference_mode()
    def cancel(self, request_id: int) -> None:
        self._waiting = [request for request in self._waiting if request.id != request_id]
        self._regroup(ended={request_id})

    def wind_up(self, request_id: int) -> None:
        for request in itertools.chain(self._waiting, *self._rows):
            if request.id == request_id:
                request.max_tokens = 1

    @torch.inference_mode()
    def poll(self) -> list[Output]:
        if self._waiting:
            rows, hidden = self._prefill()
        elif self._rows:
            rows, hidden = self._rows, self._decode()
        else:
            return []
        outputs = self._sample(rows, hidden)
        self._regroup(ended={output.id for output in outputs if output.finish})
        return outputs

    def close(self) -> None:
        pass

    def _place_of(self, name: str) -> Tensor:
        """Files name each expert's weights, and transformers holds a layer's in two tensors."""
        expert = re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
        if expert is None:
            return self._model.get_parameter_or_buffer(name)
        experts, number = self._model.get_submodule(expert[1]), int(expert[2])
        gate, up = experts.gate_up_proj[number].chunk(2)
        return {"gate": gate, "up": up, "down": experts.down_proj[number]}[expert[3]]

    def _prefill(self) -> tuple[list[IdenticalRequests], Tensor]:
        """Start one pack of waiting requests. What they have in common is computed once."""
        waiting = _identical_by(self._waiting, lambda x: (tuple(x.context), x.temperature, x.top_p))
        contexts = [np.array(identical[0].context, np.int32) for identical in waiting]
        chosen = split(contexts, PREFILL_TOKENS, self._shares_prefixes)[0]
        packed = pack([contexts[index] for index in chosen], self._shares_prefixes)
        rows = [waiting[index] for index in chosen]
        # Each request may need its own row later.
        self._cache.reserve(rows=sum(map(len, self._rows + rows)))
        attend = self._cache.prefill(packed, first_row=len(self._rows))
        hidden = self._forward(packed.tokens[None], packed.positions[None], attend)
        started = {request.id for identical in rows for request in identical}
        self._waiting = [request for request in self._waiting if request.id not in started]
        self._rows += rows
        return rows, hidden[0, [int(path[-1]) for path in packed.paths]]

    def _decode(self) -> Tensor:
        tokens = np.array([identical[0].context[-1:] for identical in self._rows])
        positions = np.array([[len(identical[0].context) - 1] for identical in self._rows])
        attend = self._cache.decode(positions[:, 0])
        return self._forward(tokens, positions, attend)[:, 0]

    def _forward(self, tokens: np.ndarray, positions: np.ndarray, attend: Attend) -> Tensor:
        output = self._model.model(
            input_ids=torch.from_numpy(tokens).to(self._device),
            position_ids=torch.from_numpy(positions).to(self._device),
            use_cache=False,
            attend=attend,
        )
        return output.last_hidden_state

    def _sample(self, rows: list[IdenticalRequests], hidden: Tensor) -> list[Output]:
        temperatures = torch.tensor(
            [[identical[0].temperature] for identical in rows], device=self._device
        )
        logits = self._model.lm_head(hidden).float()
        for row, (request, *_) in enumerate(rows):
            if request.top_p < 1 and request.temperature > 0:
                keep_nucleus(logits[row], request.temperature, request.top_p)
        tokens, logprobs = draw(logits, temperatures, self._random_numbers(rows))
        outputs = []
        for identical, *drawn in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            for request, token, logprob in zip(identical, *drawn, strict=False):
                request.extend([token])
                finish = None
                if token in self._stop_tokens and request.may_stop:
                    finish = "stop"
                elif request.max_tokens == 0:
                    finish = "length"
                outputs.append(Output(request.id, [token], [logprob], self._version, finish))
        return outputs

    def _random_numbers(self, rows: list[IdenticalRequests]) -> Tensor:
        shape = (len(rows), max(map(len, rows)))
        uniform = torch.rand(shape, generator=self._generator, device=self._device)
        seeded = [
            (row, column, seeded_uniform(request.seed, len(request.context)))
            for row, identical in enumerate(rows)
            for column, request in enumerate(identical)
            if request.seed is not None
        ]
        if seeded:
            at_rows, at_columns, numbers = map(list, zip(*seeded, strict=True))
            uniform[at_rows, at_columns] = uniform.new_tensor(numbers)
        return uniform

    def _regroup(self, ended: set[int]) -> None:
        """Requests that drew different tokens get rows of their own. The last row fills a gap."""
        for row in reversed(range(len(self._rows))):
            running = [request for request in self._rows[row] if request.id not in ended]
            if running:
                self._rows[row], *parted = _identical_by(running, lambda x: x.context[-1])
                for identical in parted:
                    self._cache.copy(row, len(self._rows))
                    self._rows.append(identical)
                continue
            last = self._rows.pop()
            if row < len(self._rows):
                self._rows[row] = last
                self._cache.copy(len(self._rows), row)


def _identical_by(
    requests: list[Request], key: Callable[[Request], Hashable]
) -> list[IdenticalRequests]:
    found: dict[Hashable, IdenticalRequests] = {}
    for request in requests:
        found.setdefault(key(request), []).append(request)
    return list(found.values())
