"""Learner ranks that stay up between tests, because each takes seconds to start."""

import gc
import multiprocessing
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch

from asyncrl.config import Config


class Ranks:
    def __init__(self, count, rendezvous, megatron_path=None):
        context = multiprocessing.get_context("spawn")
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, count, f"file://{rendezvous}", megatron_path)
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    def train(self, config, model, steps, **options):
        """Each step is a list of rounds, and each round a list of groups. Merges all results."""
        from asyncrl.wire.codec import pack

        for pipe in self.pipes:
            pipe.send((config.model_dump(), model, pack(steps), options))
        merged = [{"logprobs": {}, "gradients": {}, "weights": {}} for _ in steps]
        for pipe in self.pipes:
            assert pipe.poll(200), "a rank did not answer"
            results = pipe.recv()
            assert not isinstance(results, str), results
            for total, result in zip(merged, results, strict=True):
                assert not total["weights"].keys() & result["weights"].keys(), "published twice"
                for kind in ("logprobs", "gradients", "weights"):
                    total[kind] |= {key: torch.tensor(x) for key, x in result[kind].items()}
                assert total.setdefault("result", result["result"]) == result["result"]
        return merged

    def close(self):
        for process in self.processes:
            process.kill()


def serve(pipe, rank, count, rendezvous, megatron_path):
    gc.set_threshold(100_000)
    if megatron_path:
        sys.path.insert(0, megatron_path)
    from asyncrl.learner.setup import form_layout, prepare_megatron

    prepare_megatron("cpu")
    import megatron.core

    assert not megatron_path or megatron.core.__version__.startswith("0.19")
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=count)
    gc.freeze()  # or every collection would walk through all that was imported
    formed, taken = None, reuse_groups()
    while True:
        settings, model, steps, options = pipe.recv()
        try:
            config = Config.model_validate(settings)
            layout = [size for key, size in settings["learner"].items() if key.endswith("parallel")]
            if layout != formed:
                megatron.core.parallel_state.destroy_model_parallel()
                taken.clear()
                form_layout(config)
                formed = layout
            pipe.send(train(config, model, steps, **options))
        except BaseException:
            pipe.send(traceback.format_exc())


def reuse_groups():
    """Let a layout take over the process groups of earlier ones, but never one group twice.

    Each group has a thread that polls, and goes on after `destroy_process_group` while anything
    refers to the group. Hundreds of them would take most of a core.
    Returns how many groups are taken for each set of ranks. Clear it to free them all.
    """
    create, made, taken = torch.distributed.new_group, {}, Counter()

    def new_group(ranks=None, **options):
        members = tuple(ranks or range(torch.distributed.get_world_size()))
        taken[members] += 1
        key = (members, taken[members])
        if key not in made:
            made[key] = create(ranks, **options)
        return made[key]

    torch.distributed.new_group = new_group
    torch.distributed.destroy_process_group = lambda group: None
    return taken


def train(
    config, model, steps, load=None, save=None, chunk_rows=7, poisoned_step=None, export=None
):
    from asyncrl.config.schedule import is_published
    from asyncrl.learner import logprobs, publish
    from asyncrl.learner.checkpoint import BackgroundSaver, load_checkpoint
    from asyncrl.learner.trainer import Trainer
    from asyncrl.trajectory import Group
    from asyncrl.wire.codec import unpack

    logprobs.CHUNK_ROWS, source = chunk_rows, Path(config.model.path)
    trainer = Trainer(config, model, None if load and not config.algo.kl_coef else source)
    if load:
        load_checkpoint(trainer, load, 0)
    results = []
    for index, rounds in enumerate(unpack(steps, list[list[list[Group]]])):
        if is_published(config, trainer.version):
            trainer.mark_published()
        is_last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        results.append(train_step(trainer, rounds, index == poisoned_step and is_last_rank))
    if export:
        draft, dtype = export.with_name("draft"), config.learner.dtype
        publish.write_adapter(trainer.policy, config, draft / "adapter")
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

    def export(take):
        pairs = export_weights(trainer.policy, take)
        return {name: tensor.float().numpy().copy() for name, tensor in pairs}

    logprobs, gradients = {}, {}
    for groups in rounds:
        keys = {id(t): (g.id, i) for g in groups for i, t in enumerate(g.trajectories)}
        for batch, values in trainer.accumulate(groups):
            pieces = values.split([int(response.loss_mask.sum()) for response in batch.responses])
            for response, piece in zip(batch.responses, pieces, strict=True):
                logprobs[keys[id(response)]] = piece.numpy()
    if poison:
        weights = [p for name, p in trainer.policy.named_parameters() if "linear_fc2" in name]
        weights[0].main_grad[0, 0] = torch.nan

    update = type(trainer.optimizer).step_with_ready_grads

    def look_then_update():
        if not trainer.config.lora.rank:
            gradients.update(export(lambda parameter: parameter.main_grad))
        return update(trainer.optimizer)

    trainer.optimizer.step_with_ready_grads = look_then_update
    result = trainer.close_step()
    weights = export(torch.Tensor.detach)
    return {
        "logprobs": logprobs,
        "gradients": gradients,
        "weights": weights,
        "result": (result.skipped, result.metrics),
    }
