"""Learner ranks stay up between tests, because each takes seconds to start."""

import contextlib
import gc
import multiprocessing
import os
import sys
import traceback
import unittest.mock
from collections import Counter
from pathlib import Path

import psutil
import torch

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config


class Ranks:
    """This pool of processes runs any function on each of its ranks, in any layout."""

    def __init__(self, count, rendezvous, megatron_path=None, emulated_gpu=None):
        """`emulated_gpu` is that device's environment. Without it, the ranks run on the CPU."""
        context = multiprocessing.get_context("spawn")
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(count)), strict=True)
        device = "cuda" if emulated_gpu else "cpu"
        arguments = (theirs, f"file://{rendezvous}", megatron_path, device, emulated_gpu)
        self.first = context.Process(target=start_ranks, args=arguments, daemon=True)
        with unittest.mock.patch.dict(os.environ, emulated_gpu or {}):
            self.first.start()

    def call(self, function, config, *arguments, **options):
        """Return each rank's result of `function(config, ...)`, in the config's layout."""
        for pipe in self.pipes:
            pipe.send((function, config.model_dump(), arguments, options))
        results = []
        for pipe in self.pipes:
            assert pipe.poll(550), "a rank did not answer"
            results.append(pipe.recv())
            assert not isinstance(results[-1], str), results[-1]
        return results

    def train(self, config, model, steps, **options):
        """Each step is a list of rounds, and each round a list of groups. Results are merged."""
        from asyncrl.wire.codec import pack

        merged = [{"logprobs": {}, "gradients": {}, "weights": {}, "critic": {}} for _ in steps]
        for results in self.call(train, config, model, pack(steps), **options):
            for total, result in zip(merged, results, strict=True):
                assert not total["weights"].keys() & result["weights"].keys(), "published twice"
                for kind in ("logprobs", "gradients", "weights", "critic"):
                    total[kind] |= {key: torch.tensor(x) for key, x in result[kind].items()}
                assert total.setdefault("result", result["result"]) == result["result"]
        return merged

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.first.pid).children():
                process.kill()
        self.first.kill()


def start_ranks(pipes, rendezvous, megatron_path, device, environment):
    """One process does the imports, and then forks the other ranks."""
    gc.set_threshold(100_000)
    sys.path[:0] = [megatron_path] if megatron_path else []
    sys.path += (environment or {}).get("PYTHONPATH", "").split(os.pathsep)
    from asyncrl.learner.setup import prepare_megatron

    prepare_megatron(device)
    import megatron.core
    import torch._dynamo

    import asyncrl.learner.loop  # noqa: F401

    assert not megatron_path or megatron.core.__version__.startswith("0.19")
    rank = next((rank for rank in range(1, len(pipes)) if os.fork() == 0), 0)
    backend = "nccl" if device == "cuda" else "gloo"
    share_one_gloo_device()
    torch.distributed.init_process_group(backend, rendezvous, rank=rank, world_size=len(pipes))
    try:
        serve(pipes[rank])
    finally:
        os._exit(0)


def serve(pipe):
    import megatron.core

    from asyncrl.learner.setup import form_layout

    gc.freeze()  # or every collection would walk through all that was imported
    formed, taken = None, reuse_groups()
    while True:
        function, settings, arguments, options = pipe.recv()
        try:
            config = Config.model_validate(settings)
            layout = [size for key, size in settings["learner"].items() if key.endswith("parallel")]
            if layout != formed:
                megatron.core.parallel_state.destroy_model_parallel()
                taken.clear()
                form_layout(config)
                formed = layout
            pipe.send(function(config, *arguments, **options))
        except BaseException:
            pipe.send(traceback.format_exc())


def share_one_gloo_device():
    """Give all process groups of this rank the same gloo device.

    By default each group makes its own, with a thread that polls even while the rank is idle.
    The pools have hundreds of groups, whose threads would take most of a slow machine.
    """
    gloo = torch.distributed.ProcessGroupGloo
    create, device = gloo.__init__, gloo.create_device(interface="lo")

    def create_on_the_device(group, store, rank, size, timeout):
        options = gloo._Options()
        options._devices, options._timeout = [device], timeout
        create(group, store, rank, size, options)

    gloo.__init__ = create_on_the_device


def reuse_groups():
    """Let a layout take over the process groups of earlier ones, but never one group twice.

    A group keeps its sockets and worker threads after `destroy_process_group`, for as long as
    anything refers to it, so new groups for each layout would pile up.
    Returns how many groups are taken for each set of ranks. Clear it to free them all.
    """
    create, made, taken = torch.distributed.new_group, {}, Counter()

    def new_group(ranks=None, **options):
        members = (*(ranks or range(torch.distributed.get_world_size())), options.get("backend"))
        taken[members] += 1
        key = (members, taken[members])
        if key not in made:
            made[key] = create(ranks, **options)
        return made[key]

    torch.distributed.new_group = new_group
    torch.distributed.destroy_process_group = lambda group: None
    return taken


def train(
    config,
    model,
    steps,
    load=None,
    save=None,
    chunk_rows=7,
    poisoned_step=None,
    export=None,
    weights=None,
    images=None,
):
    from asyncrl.config.schedule import is_published
    from asyncrl.learner import logprobs, publish
    from asyncrl.learner.checkpoint import BackgroundSaver, load_checkpoint
    from asyncrl.learner.trainer import Trainer
    from asyncrl.models.images import ImageReader
    from asyncrl.trajectory import Group
    from asyncrl.wire.codec import unpack

    logprobs.CHUNK_ROWS, source = chunk_rows, weights or Path(config.model.path)
    trainer = Trainer(
        config,
        model,
        None if load and not needs_of(config).reads_first_weights else source,
        images=images and ImageReader(Path(config.model.path), images),
        companions={x: Path(config.value_of(x) or "") for x in ("algo.reference", "critic.path")},
    )
    if load:
        load_checkpoint(trainer, load, 0)
    results = []
    for index, rounds in enumerate(unpack(steps, list[list[list[Group]]])):
        if is_published(config, trainer.live, trainer.version):
            trainer.mark_published()
        is_last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        results.append(train_step(trainer, rounds, index == poisoned_step and is_last_rank))
    if export:
        draft, dtype = export.with_name("draft"), config.learner.dtype
        publish.write_adapter(
            trainer.policy, config, draft / "adapter", first=export.with_name("first_adapter")
        )
        files = publish.buckets(trainer.policy, dtype)
        publish.write_model(files, dtype, export.with_name("model_files"), draft, export)
    if save:
        saver = BackgroundSaver(torch.distributed.new_group(backend="gloo"))
        saver.start(trainer, save)
        for parameter in trainer.policy.parameters():
            parameter.data.zero_()  # the writer must be working on a copy
        saver.is_done(wait=True)
    return results


def train_step(trainer, rounds, poison):
    from asyncrl.learner.mapping import export_weights
    from asyncrl.learner.value_head import ValueHead

    def export(take, model=trainer.policy):
        pairs = export_weights(model, take)
        return {name: tensor.float().cpu().numpy().copy() for name, tensor in pairs}

    logprobs, gradients = {}, {}
    for groups in rounds:
        keys = {id(t): (g.id, i) for g in groups for i, t in enumerate(g.trajectories)}
        for batch, values in trainer.accumulate(groups):
            pieces = values.split([int(response.loss_mask.sum()) for response in batch.responses])
            for response, piece in zip(batch.responses, pieces, strict=True):
                if id(response) in keys:  # The sequences of an episode with several are copies.
                    logprobs[keys[id(response)]] = piece.cpu().numpy()
    if poison:
        weights = [p for name, p in trainer.policy.named_parameters() if "linear_fc2" in name]
        weights[0].main_grad[0, 0] = torch.nan

    optimizer = trainer.actor.optimizer
    update = type(optimizer).step_with_ready_grads

    def look_then_update():
        if all(parameter.requires_grad for parameter in trainer.policy.parameters()):
            gradients.update(export(lambda parameter: parameter.main_grad))
        return update(optimizer)

    optimizer.step_with_ready_grads = look_then_update
    result = trainer.close_step()
    weights = export(torch.Tensor.detach)
    critic = {}
    if trainer.critic:
        critic = export(torch.Tensor.detach, trainer.critic.model.module)
        for head in trainer.critic.model.module.modules():
            if isinstance(head, ValueHead):
                own = head.named_parameters("value_head")
                critic |= {name: x.detach().float().cpu().numpy().copy() for name, x in own}
    return {
        "critic": critic,
        "logprobs": logprobs,
        "gradients": gradients,
        "weights": weights,
        "result": (result.skipped, result.metrics),
    }
