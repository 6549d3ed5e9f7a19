"""The embedded engine runs a transformers model inside the rollouter's process."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from asyncrl.config import Config
from asyncrl.models.architecture import PACKED, family_of
from asyncrl.models.fast_paths import try_fast_paths, warnings_about
from asyncrl.models.folder import weight_files
from asyncrl.models.general.build import build
from asyncrl.models.general.forward import PackImages
from asyncrl.models.general.tensors import views_by_file_name
from asyncrl.models.images import ImageReader, mark_images
from asyncrl.models.packing.pack import pack, split
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.cpu_linear import pack_linears
from asyncrl.rollout.engines.interface import Output, Request
from asyncrl.rollout.engines.kv_cache import KVCache, cache_trial
from asyncrl.rollout.engines.sampler import draw, keep_nucleus, seeded_uniform
from asyncrl.rollout.engines.stepping import BatchedStepper, PlainStepper, Stepper
from asyncrl.weights.collective_receiver import PendingBroadcast

PREFILL_TOKENS = 4096

IdenticalRequests = list[Request]  # requests with the same tokens so far share a row of the batch


class EmbeddedEngine:
    """This `Engine` batches continuously: each poll is one prefill or one decode step."""

    def __init__(
        self,
        config: Config,
        model: ModelFacts,
        hf_config: Any,  # This may also be the folder that holds the config.
        seed: int,
        images: ImageReader | None = None,
        packs_linears: bool = True,
    ) -> None:
        self._device = torch.device(config.run.device)
        dtype, shape = getattr(torch, config.rollout.dtype), model.architecture
        if isinstance(hf_config, Path):
            hf_config = AutoConfig.from_pretrained(hf_config, trust_remote_code=False)
        self._model = build(hf_config, dtype, self._device, model.engine_attention)
        self._model.requires_grad_(False)
        self._places = views_by_file_name(self._model)
        self._stepper: Stepper = PlainStepper(self._model)
        self._packed, self.warnings = {}, []
        if model.engine_attention == PACKED:
            self._packed = pack_linears(self._model, self._places) if packs_linears else {}
            trial = functools.partial(cache_trial, shape, dtype)
            problems = try_fast_paths(
                config, {} if dtype == torch.float32 else {"attention": trial}
            )
            self.warnings = warnings_about(problems, "the embedded engine")
            layers, flash = (
                hf_config.get_text_config().num_hidden_layers,
                problems == {"attention": None},
            )
            self._stepper = BatchedStepper(self._model, KVCache(layers, dtype, self._device, flash))
        self._shares_prefixes = family_of(shape).shares_prefixes
        self._images, self._image_token, self._vocabulary = (
            images,
            shape.image_token,
            shape.vocab_size,
        )
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._stop_tokens = set(model.stop_tokens)
        self._keeps_cache = config.weights.cache == "keep"
        self._version = -1
        self._waiting: list[Request] = []
        self._rows: list[IdenticalRequests] = []  # the requests in each row of the cache

    def load(self, weights: Path | PendingBroadcast, version: int) -> None:
        assert isinstance(weights, Path)
        for file in weight_files(weights):
            self.load_tensors(load_file(file))
        self._version = version
        if not self._keeps_cache:
            self._waiting, self._rows = [*itertools.chain(*self._rows), *self._waiting], []

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Take tensors that have the names of the model's files."""
        for name, tensor in tensors.items():
            if name in self._packed:
                self._packed[name].load(tensor)
            if name in self._places or name not in self._packed:
                self._place_of(name).copy_(tensor)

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
            rows, logits = self._prefill()
        elif self._rows:
            rows, logits = self._rows, self._decode()
        else:
            return []
        outputs = self._sample(rows, logits[:, : self._vocabulary].float())
        self._regroup(ended={output.id for output in outputs if output.finish})
        return outputs

    def close(self) -> None:
        pass

    def _place_of(self, name: str) -> Tensor:
        """Megatron's layers name each expert's weights, even where transformers' files do not."""
        expert = re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
        if name in self._places or expert is None:
            return self._places[name]
        experts, number = self._model.get_submodule(expert[1]), int(expert[2])
        gate, up = experts.gate_up_proj[number].chunk(2)
        return {"gate": gate, "up": up, "down": experts.down_proj[number]}[expert[3]]

    def _prefill(self) -> tuple[list[IdenticalRequests], Tensor]:
        """Start one pack of waiting requests. What they have in common is computed once."""
        waiting = _identical_by(
            self._waiting, lambda x: (tuple(x.context), x.images, x.temperature, x.top_p)
        )
        contexts = [
            mark_images(np.array(first.context, np.int32), first.images, self._image_token)
            for first, *_ in waiting
        ]
        chosen = split(contexts, PREFILL_TOKENS, self._shares_prefixes)[0]
        packed = pack([contexts[index] for index in chosen], self._shares_prefixes)
        rows = [waiting[index] for index in chosen]
        images = PackImages(self._images, {x.key: x.tokens for row in rows for x in row[0].images})
        most_rows = sum(map(len, self._rows + rows))  # Each request may need its own row later.
        logits = self._stepper.prefill(packed, images, len(self._rows), most_rows)
        started = {request.id for identical in rows for request in identical}
        self._waiting = [request for request in self._waiting if request.id not in started]
        self._rows += rows
        return rows, logits

    def _decode(self) -> Tensor:
        tokens = np.array([identical[0].context[-1] for identical in self._rows])
        places = np.array([len(identical[0].context) - 1 for identical in self._rows])
        return self._stepper.decode(tokens, places)

    def _sample(self, rows: list[IdenticalRequests], logits: Tensor) -> list[Output]:
        temperatures = torch.tensor(
            [[identical[0].temperature] for identical in rows], device=self._device
        )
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
                    self._stepper.copy(row, len(self._rows))
                    self._rows.append(identical)
                continue
            last = self._rows.pop()
            if row < len(self._rows):
                self._rows[row] = last
                self._stepper.copy(len(self._rows), row)


def _identical_by(
    requests: list[Request], key: Callable[[Request], Hashable]
) -> list[IdenticalRequests]:
    found: dict[Hashable, IdenticalRequests] = {}
    for request in requests:
        found.setdefault(key(request), []).append(request)
    return list(found.values())
