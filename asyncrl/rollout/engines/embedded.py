"""An engine inside the rollouter's process: continuous batching on a transformers model."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from asyncrl.config import Config
from asyncrl.models.folder import weight_files
from asyncrl.packing.pack import pack, split
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.interface import Output, Request
from asyncrl.rollout.engines.kv_cache import Attend, KVCache
from asyncrl.weights.feed import Feed

PREFILL_TOKENS = 4096


def _cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query, key, value), None


AttentionInterface.register("asyncrl", _cached_attention)


class EmbeddedEngine:
    def __init__(self, config: Config, model: ModelFacts, model_files: Path, seed: int) -> None:
        self._device = torch.device(config.run.device)
        dtype = getattr(torch, config.rollout.dtype)
        with no_init_weights(), self._device:
            self._model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(model_files), dtype=dtype, attn_implementation="asyncrl"
            )
        self._model.tie_weights()
        self._model.eval().requires_grad_(False)
        self._cache = KVCache(model.architecture, dtype, self._device)
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._stop_tokens = set(model.stop_tokens)
        self._keeps_cache = config.weights.cache == "keep"
        self._version = -1
        self._waiting: list[Request] = []
        self._running: list[Request] = []  # in the order of the cache's rows

    def load(self, weights: Path | Feed, version: int) -> None:
        assert isinstance(weights, Path)
        for file in weight_files(weights):
            for name, tensor in load_file(file).items():
                self._place_of(name).copy_(tensor)
        self._version = version
        if not self._keeps_cache:
            self._waiting, self._running = self._running + self._waiting, []

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    @torch.inference_mode()
    def cancel(self, request_id: int) -> None:
        self._waiting = [request for request in self._waiting if request.id != request_id]
        self._retire({request_id})

    @torch.inference_mode()
    def poll(self) -> list[Output]:
        if self._waiting:
            requests, hidden = self._prefill()
        elif self._running:
            requests, hidden = self._running, self._decode()
        else:
            return []
        outputs = self._sample(requests, hidden)
        self._retire({output.id for output in outputs if output.finish})
        return outputs

    def close(self) -> None:
        pass

    def _place_of(self, name: str) -> Tensor:
        """Files name each expert's weights, and transformers holds a layer's in two tensors."""
        expert = re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)
        if expert is None:
            return self._model.get_parameter(name)
        experts, number = self._model.get_submodule(expert[1]), int(expert[2])
        gate, up = experts.gate_up_proj[number].chunk(2)
        return {"gate": gate, "up": up, "down": experts.down_proj[number]}[expert[3]]

    def _prefill(self) -> tuple[list[Request], Tensor]:
        """Start one pack of waiting requests. What they have in common is computed once."""
        contexts = [np.array(request.context, np.int32) for request in self._waiting]
        chosen = split(contexts, PREFILL_TOKENS)[0]
        packed = pack([contexts[index] for index in chosen])
        attend = self._cache.prefill(packed, first_row=len(self._running))
        hidden = self._forward(packed.tokens[None], packed.positions[None], attend)
        requests = [self._waiting[index] for index in chosen]
        started = {request.id for request in requests}
        self._waiting = [request for request in self._waiting if request.id not in started]
        self._running += requests
        return requests, hidden[0, [int(path[-1]) for path in packed.paths]]

    def _decode(self) -> Tensor:
        tokens = np.array([request.context[-1:] for request in self._running])
        positions = np.array([[len(request.context) - 1] for request in self._running])
        attend = self._cache.decode(torch.from_numpy(positions[:, 0]).to(self._device))
        return self._forward(tokens, positions, attend)[:, 0]

    def _forward(self, tokens: np.ndarray, positions: np.ndarray, attend: Attend) -> Tensor:
        output = self._model.model(
            input_ids=torch.from_numpy(tokens).to(self._device),
            position_ids=torch.from_numpy(positions).to(self._device),
            use_cache=False,
            attend=attend,
        )
        return output.last_hidden_state

    def _sample(self, requests: list[Request], hidden: Tensor) -> list[Output]:
        temperatures = torch.tensor([[r.temperature] for r in requests], device=self._device)
        logits = self._model.lm_head(hidden).float()
        for row, request in enumerate(requests):
            if request.top_p < 1 and request.temperature > 0:
                keep_nucleus(logits[row], request.temperature, request.top_p)
        tokens, logprobs = draw(logits, temperatures, self._generator)
        outputs = []
        for request, token, logprob in zip(
            requests, tokens.tolist(), logprobs.tolist(), strict=True
        ):
            request.extend([token])
            finish = None
            if token in self._stop_tokens:
                finish = "stop"
            elif request.max_tokens == 0:
                finish = "length"
            outputs.append(Output(request.id, [token], [logprob], self._version, finish))
        return outputs

    def _retire(self, finished: set[int]) -> None:
        """Fill each freed row with the last one."""
        for row in reversed(range(len(self._running))):
            if self._running[row].id in finished:
                last = self._running.pop()
                if row < len(self._running):
                    self._running[row] = last
                    self._cache.move(len(self._running), row)


def keep_nucleus(logits: Tensor, temperature: float, top_p: float) -> None:
    """Rule out all but the likeliest tokens that together reach `top_p`."""
    probabilities, order = (logits / temperature).softmax(dim=0).sort(descending=True)
    logits[order[probabilities.cumsum(dim=0) - probabilities >= top_p]] = -torch.inf


def draw(logits: Tensor, temperatures: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability. Temperature 0 takes the likeliest."""
    greedy = temperatures == 0
    probabilities = (logits / temperatures.masked_fill(greedy, 1.0)).softmax(dim=1)
    # Inverting the distribution takes one random number a row; multinomial takes one a token.
    cumulative = probabilities.cumsum(dim=1)
    uniform = torch.rand(temperatures.shape, generator=generator, device=logits.device)
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[1] - 1)
    if greedy.any():
        tokens = torch.where(greedy, logits.argmax(dim=1, keepdim=True), tokens)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()
