"""These tests compare a real SGLang server with transformers, for each of today's models.

The cases of one model share a server. Its weights alternate between two unrelated sets, so that a
tensor, a derived value or a cache entry that an update misses shows in the log-probabilities.
"""

import itertools
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from asyncrl.models.images import ImageReader, image_path
from asyncrl.rollout.engines.interface import Request
from asyncrl.rollout.engines.sglang.engine import SglangEngine
from asyncrl.rollout.engines.sglang.image_files import ImageFiles
from asyncrl.rollout.engines.sglang.server import Server
from asyncrl.trajectory import Image, Trajectory
from asyncrl.weights.buckets import as_buckets
from asyncrl.weights.collective_receiver import CollectiveReceiver, PendingBroadcast
from asyncrl.weights.collective_sender import Broadcaster
from asyncrl.weights.sender import WeightSender
from asyncrl.wire.messages import ReplicaHello, Serve
from tests.support.images import draw, make_vision_model
from tests.support.todays_models import CONFIGS, VOCABULARY, make_todays_model
from tests.test_engines import KEY, PROMPT, prepare

pytestmark = pytest.mark.slow

START, END, PLACEHOLDER = range(VOCABULARY, VOCABULARY + 3)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def changed(name, **changes):
    return CONFIGS[name][0], CONFIGS[name][1] | changes


# These configs have what published models have, and the usual tiny ones lack.
VARIANTS = {
    "deepseek_v3": changed("deepseek_v3", rope_parameters=YARN),
    "qwen3_next": changed("qwen3_next", rope_parameters={"rope_theta": 100.0}),
    "qwen3_5": changed("qwen3_5", tie_word_embeddings=True),
}
# Each key gives a width and a height in pixels. The first two images take the same placeholders.
IMAGE_SIZES = {1: (24, 32), 2: (24, 32), 3: (40, 16)}


IN_CI = ["qwen3_5_moe", "qwen3_vl", "deepseek_v3"]
EXTENDED = ["qwen3_5", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
EXTENDED += ["moonlight", "glm4_moe", "gemma3"]
MODELS = IN_CI + [pytest.param(name, marks=pytest.mark.extended) for name in EXTENDED]


class Replica:
    """A replica has a server, its two sets of weights, and some images if the model takes them."""

    def __init__(self, name, task, folder, stack):
        self.version, self.has_vision = -1, "vision_config" in CONFIGS[name][1]
        self.has_experts = "num_experts_per_tok" in str(CONFIGS[name])
        make = make_vision_model if self.has_vision else make_todays_model
        self.folders = [make(folder / f"{x}", name, x) for x in (1, 2)]
        kind = "ImageTextToText" if self.has_vision else "CausalLM"
        load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
        self.references = [load(x).eval() for x in self.folders]
        settings = [f"model.path={self.folders[0]}", "rollout.engine=sglang", "weights.cache=keep"]
        settings += ["rollout.max_running=6"]
        config, self.model, files = prepare(task, folder / "files", *settings)
        config = config.model_copy(deep=True)
        config.learner.replay_routing = self.has_experts
        self.reader = ImageReader(files, folder)
        for key, size in IMAGE_SIZES.items():
            image_path(folder, key).write_bytes(draw(key, *size))
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = Server(config, self.model, files, self.scratch, folder / "log", seed=0)
        images = ImageFiles(self.reader, self.scratch / "images", "float32")
        self.engine = stack.enter_context(closing(SglangEngine(server, self.model, False, images)))
        sender = WeightSender(KEY, "127.0.0.1", Broadcaster(folder, "cpu", 1, 60))
        self._sender = stack.enter_context(closing(sender))
        blank = PendingBroadcast("float32", "gloo", 1, 60, [])
        self._receiver = CollectiveReceiver(
            ReplicaHello("a", 0), KEY, self.model.architecture, blank
        )

    def update(self, transport):
        """Load the other set of weights. A broadcast has a bucket for each tensor."""
        self.version += 1
        weights = self.folders[self.version % 2]
        if transport == "collective":
            tensors = load_file(weights / "model.safetensors").items()
            self._sender.offer(self.version, as_buckets(tensors, "float32", 1), keep=False)
            self._receiver.want(Serve(self.version, [self._sender.address]))
            weights = self._receiver.poll().weights
        self.engine.load(weights, self.version)

    def prompts(self):
        """Return prompts, each with its images. Some have the same ids, and some share a start."""
        prompts = [(PROMPT, ()), (PROMPT[:1], ()), (PROMPT * 3, ())]
        for keys in [(1,), (2,), (3, 1)] if self.has_vision else []:
            images = [Image(key, IMAGE_SIZES[key][0] * IMAGE_SIZES[key][1] // 64) for key in keys]
            spans = [[5, START, *[PLACEHOLDER] * image.tokens, END] for image in images]
            # The last ids stand for a response so far, in which the model sampled placeholders.
            ids = [*itertools.chain(*spans), *PROMPT, START, PLACEHOLDER, PLACEHOLDER + 1, 7]
            prompts.append((ids, tuple(images)))
        return prompts

    def sample(self, prompts, length, between_polls=lambda responses: None):
        """Return a response to each prompt, and the bytes of its routes."""
        responses, routes = [Trajectory() for _ in prompts], defaultdict(bytes)
        for number, (ids, images) in enumerate(prompts):
            wanted = {"routes": 0} if self.has_experts else {}
            options = {"may_stop": False, "wanted_streams": wanted, "images": images}
            self.engine.submit(Request(number, list(ids), length, 1.0, **options))
        while not all(response.finish for response in responses):
            for output in self.engine.poll():
                responses[output.id].extend(output.tokens, output.logprobs, output.version)
                responses[output.id].finish = output.finish
                routes[output.id] += output.streams.get("routes", b"")
            between_polls(responses)
        return responses, routes

    @torch.no_grad()
    def expected(self, version, prompt, tokens):
        """Return transformers' log-probabilities of the tokens, and each router's choices."""
        model, (ids, images) = self.references[version % 2], prompt
        ids, inputs, routes = torch.tensor([[*ids, *tokens[:-1]]]), {}, {}
        if images:
            tensors = [self.reader.tensors_of(image.key) for image in images]
            inputs = {name: torch.cat([x[name] for x in tensors]) for name in tensors[0]}
            is_image = ids == PLACEHOLDER
            is_image &= is_image.cumsum(1) <= sum(image.tokens for image in images)
            inputs["mm_token_type_ids"] = is_image.int()
        # transformers would take a sampled placeholder for an image, so only the embedding sees it.
        shown = ids.masked_fill((ids == PLACEHOLDER) & ~is_image, 0) if images else ids
        with ExitStack() as hooks:
            embedding = model.get_input_embeddings()
            hooks.enter_context(embedding.register_forward_pre_hook(lambda *_: (ids,)))
            for name, router in model.named_modules():
                if name.endswith(".mlp.gate"):
                    layer = int(name.split(".")[-3])
                    note = lambda _, __, out, layer=layer: routes.update({layer: out[-1]})  # noqa: E731
                    hooks.enter_context(router.register_forward_hook(note))
            logits = model(input_ids=shown, **inputs).logits[0, -len(tokens) :]
        logprobs = logits.log_softmax(-1)[range(len(tokens)), list(tokens)].tolist()
        return SimpleNamespace(logprobs=logprobs, routes=routes)


@pytest.fixture(scope="module", params=MODELS)
def replica(request, task, tmp_path_factory, sglang_python):
    with ExitStack() as stack:
        with mock.patch.dict(CONFIGS, VARIANTS):
            replica = Replica(request.param, task, tmp_path_factory.mktemp(request.param), stack)
        yield replica


@pytest.mark.parametrize("transport", ["staged", "collective"])
def test_logprobs_and_routes_follow_each_update(replica, transport):
    for _ in range(2):
        replica.update(transport)
        prompts = replica.prompts() * 2
        responses, routes = replica.sample(prompts, 8)
        for number, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            expected = replica.expected(replica.version, prompt, response.tokens)
            assert list(response.logprobs) == pytest.approx(expected.logprobs, abs=1e-4)
            assert bool(expected.routes) == replica.has_experts
            for layer, chosen in expected.routes.items():
                reported = torch.tensor(list(routes[number])).view(len(chosen), -1, 2)[:, layer]
                assert reported.sort().values.tolist() == chosen.sort().values.tolist()


def test_a_request_that_goes_on_from_a_cached_response_matches(replica):
    replica.update("staged")
    prompts = replica.prompts()
    for _ in range(3):
        responses, _ = replica.sample(prompts, 4)
        for prompt, response in zip(prompts, responses, strict=True):
            expected = replica.expected(replica.version, prompt, response.tokens)
            assert list(response.logprobs) == pytest.approx(expected.logprobs, abs=1e-4)
        prompts = [
            ([*ids, *response.tokens, 9, 10], images)
            for (ids, images), response in zip(prompts, responses, strict=True)
        ]


@pytest.mark.parametrize("cache", ["recompute", "keep"])
def test_no_request_starts_from_the_cache_of_older_weights(replica, monkeypatch, cache):
    """More requests are submitted than run at once, so some start after each update."""
    replica.update("staged")
    monkeypatch.setattr(replica.engine, "_keeps_cache", cache == "keep")

    def update(responses):
        if any(response.versions.count(replica.version) > 6 for response in responses):
            replica.update("staged")

    prompts = (replica.prompts() * 4)[:12]
    responses, _ = replica.sample(prompts, 24, update)
    for prompt, response in zip(prompts, responses, strict=True):
        # On a kept cache, only a response's first version has computed all of its context.
        for version in response.versions[:1] if cache == "keep" else set(response.versions):
            own = np.equal(response.versions, version)
            expected = np.array(replica.expected(version, prompt, response.tokens).logprobs)
            assert np.array(response.logprobs)[own] == pytest.approx(expected[own], abs=1e-4)
    assert any(len(set(response.versions)) > 1 for response in responses)
    assert len({response.versions[0] for response in responses}) > 1
