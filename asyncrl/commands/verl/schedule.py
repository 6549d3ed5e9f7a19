"""This module converts verl's steps into ours: batch, staleness, length and learning rate."""

import math
from typing import NamedTuple

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.entry import VerlTrainer
from asyncrl.commands.verl.overrides import ACTOR, Overrides

OPTIM = f"{ACTOR}.optim"
SHAPES = {shape: shape for shape in ("constant", "linear", "cosine")}
SPIN_WARMUP_STEPS = 15


class UpdateCounts(NamedTuple):
    """These say how many optimizer updates verl makes in each of its two units of time."""

    per_version: int  # between two transfers of weights; verl's intervals count these
    per_call: int  # in one call of the actor, which advances the learning rate's schedule once


def convert_schedule(
    given: Overrides, result: Conversion, trainer: VerlTrainer, rows: int | None
) -> None:
    """Set all that is counted in steps. `rows` is the size of the training data, if known."""
    key, usual = f"{ACTOR}.ppo_mini_batch_size", 256
    if trainer.is_spin:  # That recipe makes one update from a whole batch.
        given.ignore(key)
        key, usual = "data.train_batch_size", 1024
    prompts, name = given.whole(key, default=usual), key.rpartition(".")[2]
    result.set("batch.prompts", prompts)
    result.note(f"A step here is one optimizer update, so batch.prompts = {name} = {prompts}.")
    if trainer.kind == "fully_async":
        updates = _fully_async(given, result)
    else:
        updates = _in_batches(given, result, trainer)
    result.set("staleness.publish_every", updates.per_version)
    convert_length(given, result, trainer, updates, rows)
    _convert_intervals(given, result, updates.per_version)
    convert_rate(given, result, trainer, updates)


def _fully_async(given: Overrides, result: Conversion) -> UpdateCounts:
    batches = given.whole("async_training.require_batches", default=1)
    calls = given.whole("async_training.trigger_parameter_sync_step", default=4)
    extra = given.number("async_training.staleness_threshold", default=0.1)
    given.ignore("data.train_batch_size")
    updates = batches * calls
    lag = math.floor(round((1 + extra) * updates, 6)) - 1
    result.set("staleness.max_lag", lag)
    result.set("staleness.lead", lag)
    result.note(
        f"publish_every = require_batches {batches} x trigger_parameter_sync_step {calls} "
        f"= {updates}."
    )
    result.note(
        f"lead = floor((1 + staleness_threshold {extra:g}) x {updates}) - 1 = {lag}, which admits "
        f"as many prompts ahead. max_lag is {lag} too. verl does not limit a token's age, so raise "
        "max_lag if steps wait for long responses."
    )
    if not given.switch("async_training.partial_rollout", default=True):
        result.note(
            "The script turns partial_rollout off. Here a running response always goes on under "
            "new weights, and each token is weighed against the version that sampled it."
        )
    return UpdateCounts(updates, batches)


def _in_batches(given: Overrides, result: Conversion, trainer: VerlTrainer) -> UpdateCounts:
    prompts, batch = result.get("batch.prompts"), given.whole("data.train_batch_size", default=1024)
    updates = max(1, batch // prompts)
    result.note(f"publish_every = train_batch_size {batch} / {prompts} = {updates}.")
    if batch % prompts:
        result.mark(
            f"train_batch_size {batch} is no multiple of ppo_mini_batch_size {prompts}, and every "
            "step here has the same size. Check batch.prompts and staleness.publish_every."
        )
    if trainer.kind in ("sync", "one_step_off"):
        given.ignore("trainer.v1.*_async.*", "trainer.v1.sampler.max_off_policy_*")
        lag = (2 if trainer.kind == "one_step_off" else 1) * updates - 1
        result.set("staleness.max_lag", lag)
        result.set("staleness.lead", lag)
        result.note(
            f"lead = max_lag = {lag}, the lag of the last update on one of verl's batches. To "
            "overlap sampling and training more, raise max_lag and set lead to auto."
        )
        return UpdateCounts(updates, updates)
    _limit_age(given, result, trainer, updates)
    return UpdateCounts(updates, 1 if trainer.kind == "separate_async" else updates)


def _limit_age(given: Overrides, result: Conversion, trainer: VerlTrainer, updates: int) -> None:
    """Convert the staleness of the two asynchronous modes that `trainer.v1` has."""
    ahead = given.number(f"trainer.v1.{trainer.kind}.num_warmup_batches", default=1)
    given.take_if("trainer.v1.separate_async.parameter_sync_step", updates)
    given.ignore(f"trainer.v1.{'colocate' if trainer.kind == 'separate_async' else 'separate'}_*")
    lead, limit = math.floor((1 + ahead) * updates) - 1, "trainer.v1.sampler.max_off_policy"
    rule = given.choice(f"{limit}_strategy", among={"drop": "drop", "wait": "wait"}, default="drop")
    if given.take_if(f"{limit}_threshold", None):
        lag, rule = lead, "allow"
    else:
        lag = given.whole(f"{limit}_threshold", default=8) * updates - 1
    result.set("staleness.max_lag", lag)
    result.set("staleness.lead", min(lead, lag))
    result.set("staleness.overdue", rule)
    result.note(
        f"lead = (1 + num_warmup_batches {ahead:g}) x {updates} - 1, up to max_lag = {lag}, which "
        "follows from max_off_policy_threshold. verl drops a group that is too old once it has "
        "ended, and staleness.overdue=drop stops it at its deadline."
    )


def convert_length(
    given: Overrides,
    result: Conversion,
    trainer: VerlTrainer,
    updates: UpdateCounts,
    rows: int | None,
) -> None:
    """Set `run.steps` to the lowest of verl's limits, since verl stops at the first it meets."""
    prompts, each, limits = result.get("batch.prompts"), updates.per_version, {}
    is_streamed = trainer.kind == "fully_async"
    epochs = given.whole("rollout.total_epochs", "trainer.total_epochs", default=30)
    if is_streamed and given.has("rollout.total_rollout_steps"):
        given.ignore("trainer.total_training_steps")
    if total := given.whole("trainer.total_training_steps"):
        limits[f"total_training_steps {total} x {each}"] = total * each
    usual = 100 if is_streamed and not limits else None
    if not given.take_if("rollout.total_rollout_steps", None) and (
        total := given.whole("rollout.total_rollout_steps", default=usual)
    ):
        limits[f"total_rollout_steps {total} / {prompts}"] = total // prompts
    if rows and is_streamed:
        limits[f"total_epochs {epochs} x {rows} rows / {prompts}"] = epochs * rows // prompts
    elif rows and (batches := rows // (prompts * each)):
        formula = f"total_epochs {epochs} x {batches} whole batches in {rows} rows x {each}"
        limits[formula] = epochs * batches * each
    if limits:
        formula = min(limits, key=limits.__getitem__)
        result.set("run.steps", max(1, limits[formula]))
        result.note(f"run.steps = {formula} = {result.get('run.steps')}.")
    else:
        result.notes.insert(
            0,
            f"Set run.steps yourself, to total_epochs {epochs} x the training rows / {prompts}. "
            "The rows could not be counted here, and without it the run ends after 100 steps.",
        )


def _convert_intervals(given: Overrides, result: Conversion, updates: int) -> None:
    test = max(0, given.whole("trainer.test_freq", "rollout.test_freq", default=0, least=-1))
    save = max(0, given.whole("trainer.save_freq", default=0, least=-1))
    kept = given.whole("trainer.max_actor_ckpt_to_keep", least=-1)
    result.set("eval.every_steps", test * updates if result.get("data.eval") else 0)
    result.set("checkpoint.every_steps", save * updates or None)
    result.set("checkpoint.keep_last", kept if kept and kept > 0 else None)
    if test or save:
        result.note(f"test_freq and save_freq count versions, and so are taken x {updates}.")
    if save and not result.get("checkpoint.keep_last"):
        result.note("verl would keep every checkpoint. Here checkpoint.keep_last says how many.")


def convert_rate(
    given: Overrides, result: Conversion, trainer: VerlTrainer, updates: UpdateCounts
) -> None:
    """Set the learning rate and its schedule, once the run's length is set."""
    names = (f"{OPTIM}.{name}" for name in ("warmup_style", "lr_scheduler_type", "lr_decay_style"))
    shape = given.choice(*names, among=SHAPES, default="constant")
    rate = given.number(f"{OPTIM}.lr", default=1e-6)
    usual = SPIN_WARMUP_STEPS if trainer.is_spin else 0
    warmup = max(0, given.whole(f"{OPTIM}.lr_warmup_steps", default=usual, least=-1))
    share = given.number(f"{OPTIM}.lr_warmup_steps_ratio", default=0)
    lengths = [f"{OPTIM}.lr_decay_steps"]
    if trainer.kind == "fully_async":  # The other trainers overwrite this key with their length.
        lengths.append(f"{OPTIM}.total_training_steps")
    length = max(0, given.whole(*lengths, default=0, least=-1)) * updates.per_call
    result.set("learner.lr", rate)
    if shape != "constant" or (share and not warmup):
        length = length or _schedule_length(result)
        warmup = warmup or int(share * (length // updates.per_call))
    if warmup:
        result.set("learner.warmup_steps", warmup * updates.per_call)
    if warmup and updates.per_call > 1:
        result.note(
            f"warmup_steps = {warmup} of verl's x {updates.per_call}, since verl advances its "
            "schedule once for each call of the actor. Here the rate changes with every update."
        )
    if shape == "constant":
        return given.ignore(f"{OPTIM}.min_lr*", f"{OPTIM}.num_cycles", f"{OPTIM}.lr_wsd_*")
    floor = given.number(f"{OPTIM}.min_lr", default=0) / (rate or 1)
    result.set("learner.lr_schedule", shape)
    result.set("learner.schedule_steps", length or None)
    result.set("learner.min_lr_ratio", given.number(f"{OPTIM}.min_lr_ratio") or floor or None)


def _schedule_length(result: Conversion) -> int:
    """Return the run's steps, over which the schedule lasts, or mark the config and return 0."""
    steps: int = result.get("run.steps", 0)
    if not steps:
        result.mark(
            "The learning rate's schedule depends on the run's length, and the training rows could "
            "not be counted here. Give trainer.total_training_steps after the script's name."
        )
    return steps
