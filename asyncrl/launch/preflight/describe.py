"""This module says what a checked run would do, for people and as JSON."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from asyncrl.algo.needs import needs_of
from asyncrl.config import Config
from asyncrl.config.algo import RETURN_ADVANTAGES, AlgoSettings
from asyncrl.config.distillation import teacher_for, teacher_servers
from asyncrl.config.env import EnvSettings
from asyncrl.config.schema import Mode
from asyncrl.config.sources import SourceTask
from asyncrl.config.teacher import is_served, public_name
from asyncrl.launch.placement import NodeAllocation, fewest_nodes
from asyncrl.launch.preflight import CheckedRun
from asyncrl.launch.preflight.hosts import host_needs
from asyncrl.launch.preflight.supervised import first_row_parts
from asyncrl.models.architecture import GENERAL
from asyncrl.models.images import shorten_placeholders
from asyncrl.tasks.data.columns import value_at
from asyncrl.tasks.data.prepare import Prepared

Topics = list[tuple[str, str]]
SHOWN_CHARACTERS = 1000  # at each end of a long prompt

GENERAL_ROUTE = (
    "The learner trains transformers' layers, so each rank holds the whole model. They lack "
    "tensor, pipeline, context and expert parallelism, routing replay and Transformer Engine."
)


def describe(
    checked: CheckedRun, in_detail: bool = False, references: Sequence[dict[str, Any]] = ()
) -> list[str]:
    """Return the lines that introduce a run.

    The detail adds what the model will see, the placement and the memory. `references` says, for
    each source, what its own answers scored.
    """
    config, model = checked.config, checked.model.architecture
    kind = checked.source.hf_config.model_type
    topics = [("model", f"{config.model.path} ({kind}, {model.layers} layers)")]
    if in_detail and model.family == GENERAL:
        topics.append(("layers", GENERAL_ROUTE))
    topics += [("data", _source(source, config)) for source in checked.train]
    topics += [("eval", _source(source, config)) for source in checked.eval]
    if in_detail:
        topics += _first_row(checked) if config.is_supervised else _what_the_model_sees(checked)
    topics += _by_source("reward", config, lambda x: " + ".join(t.fn for t in x.reward.terms()))
    topics += [("reward", _reference_reward(**each)) for each in references if each["rows"]]
    topics += _by_source("env", config, lambda task: _env(task.env))
    topics += _by_source("teacher", config, lambda task: _teacher(config, task))
    topics += _layout(config)
    if in_detail:
        topics += _placement(config) + _memory(checked)
    resume = "" if checked.resume_step is None else f" (resumes after step {checked.resume_step})"
    topics.append(("folder", f"{checked.folder.root}{resume}"))
    return _lines(topics + [("warning", warning) for warning in checked.warnings])


def describe_settings(config: Config) -> list[str]:
    """Return only those lines that need neither the model nor the data."""
    return _lines(_layout(config) + _placement(config))


def describe_as_json(checked: CheckedRun) -> dict[str, Any]:
    """Return the report that `asyncrl check --json` prints."""
    first, columns = checked.train[0].first_row, checked.train[0].info.columns
    return {
        "rows": sum(source.rows for source in checked.train),
        "skipped": sum(source.skipped for source in checked.train),
        "first": {
            "prompt": value_at(first, columns.prompt),
            "answer": value_at(first, columns.answer),
        },
        "first_prompt_text": _first_prompt(checked),
        "stop_tokens": checked.model.stop_tokens,
        "eval_rows": sum(source.rows for source in checked.eval),
        "longest_prompt": max(source.longest for source in checked.train + checked.eval),
        "resume_step": checked.resume_step,
        "placement": [list(map(asdict, node)) for node in fewest_nodes(checked.config)],
        "memory": _estimate(checked),
        "warnings": checked.warnings,
        "config": checked.config.model_dump(mode="json"),
    } | ({"first_sequences": _first_sequences(checked)} if checked.config.is_supervised else {})


def _lines(topics: Topics) -> list[str]:
    return [f"{topic:<8} {text}" for topic, text in topics]


def _by_source(topic: str, config: Config, text_of: Callable[[SourceTask], str]) -> Topics:
    """Give each distinct text a line, which names its sources unless all of them share it."""
    labels = defaultdict(list)
    for task in [] if config.is_supervised else config.tasks():
        labels[text_of(task)].append(task.source.label + " (eval)" * task.is_held_out)
    return [
        (topic, f"{text} for {', '.join(its)}" if len(labels) > 1 else text)
        for text, its in labels.items()
        if text
    ]


def _env(env: EnvSettings) -> str:
    return ", ".join(filter(None, [env.driver, *env.tools, *(x.label for x in env.mcp)]))


def _teacher(config: Config, task: SourceTask) -> str:
    teacher, settings = teacher_for(config, task), config.teacher
    if teacher is None or not is_served(teacher):
        return public_name(teacher or "")
    engine = f"{settings.replicas} x {config.rollout.engine} at TP{settings.tensor_parallel}"
    return f"{teacher} ({engine})"


def _what_the_model_sees(checked: CheckedRun) -> Topics:
    topics, columns = [], checked.train[0].info.columns
    if (text := _first_prompt(checked)) is not None:
        text = _shortened(shorten_placeholders(text))
        topics.append(("prompt", f"The first, from the column {columns.prompt}, is:"))
        topics += [("", f"| {line}") for line in text.split("\n")]
    if columns.answer is not None:
        answer = repr(value_at(checked.train[0].first_row, columns.answer))[:SHOWN_CHARACTERS]
        topics.append(("answer", f"The first, from the column {columns.answer}, is {answer}"))
    decode = checked.source.tokenizer.decode
    stops = [f"{decode([token])} ({token})" for token in checked.model.stop_tokens]
    return [*topics, ("stops", ", ".join(stops) or "none")]


def _first_sequences(checked: CheckedRun) -> list[list[dict[str, Any]]]:
    return first_row_parts(checked.train[0], checked.source.tokenizer)


def _first_row(checked: CheckedRun) -> Topics:
    """Show the first row of supervised data, with a mark beside the lines that have a loss."""
    topics = []
    for number, parts in enumerate(_first_sequences(checked)):
        title = "It goes on in a further sequence:" if number else "The first has a loss beside +:"
        topics.append(("row", title))
        for part in parts:
            lines = _shortened(part["text"]).removesuffix("\n").split("\n")
            topics += [("", f"{'+' if part['loss'] else '|'} {line}") for line in lines]
    return topics


def _shortened(text: str) -> str:
    if (left_out := len(text) - 2 * SHOWN_CHARACTERS) <= 0:
        return text
    return f"{text[:SHOWN_CHARACTERS]}\n[{left_out:,} more characters]\n{text[-SHOWN_CHARACTERS:]}"


def _first_prompt(checked: CheckedRun) -> str | None:
    """Decode the ids of the first prompt that was tokenised, unless an environment makes them."""
    if checked.config.is_supervised:
        return _first_sequences(checked)[0][0]["text"]
    source = checked.train[0]
    tokens = source.tokens_at(int((source.index["tokens"] > 0).argmax()))
    return checked.source.tokenizer.decode(tokens, skip_special_tokens=False) if tokens else None


def _reference_reward(source: str, rows: int, mean: float) -> str:
    return f"The references of {rows} rows of {source} score {mean:.3g} on average."


def _source(source: Prepared, config: Config) -> str:
    text, columns = f"{source.rows:,} prompts from {source.info.label}", source.info.columns
    if config.is_supervised:
        names = " and ".join(filter(None, [columns.prompt, columns.answer]))
        text = f"{source.rows:,} rows of {names} from {source.info.label}"
    if source.image_rows:
        text += f", {source.image_rows:,} of them with images"
    if source.skipped:
        text += f", and {source.skipped:,} skipped as too long"
    if source.untokenised:
        text += f"; the {source.untokenised:,} shortest are measured when they are drawn"
    return text


def _layout(config: Config) -> Topics:
    batch, rollout, learner = config.batch, config.rollout, config.learner
    staleness, device = config.staleness, config.run.device
    responses = batch.prompts * batch.samples_per_prompt
    engine = f"{rollout.replicas} x {rollout.engine} at TP{rollout.tensor_parallel}"
    topics = [("rollout", f"{engine}, {rollout.dtype} on {device}")]
    if config.mode is Mode.EVALUATE:
        return topics
    steps = (
        f"{config.run.steps:,} of {batch.prompts} prompts x {batch.samples_per_prompt} = "
        f"{responses:,} responses, up to {responses * rollout.max_new_tokens:,} tokens each step"
    )
    ranks = (
        f"TP{learner.tensor_parallel} x PP{learner.pipeline_parallel} x DP{learner.data_parallel}"
    )
    if learner.context_parallel > 1:
        ranks += f" x CP{learner.context_parallel}"
    if learner.expert_parallel > 1:
        ranks += f" with EP{learner.expert_parallel}"
    details = [ranks, f"{learner.dtype} on {device}"]
    if learner.kernels == "transformer_engine":
        details.append("Transformer Engine")
    if config.lora.rank:
        details.append(f"LoRA of rank {config.lora.rank}")
    if not needs_of(config).shares_prefixes:
        details.append("prefixes not shared")
    if config.is_supervised:
        steps = (
            f"{config.run.steps:,} of {batch.prompts} rows, supervised on the assistant's tokens"
        )
        return [("steps", steps), ("learner", ", ".join(details))]
    return [
        ("steps", steps),
        *topics,
        ("learner", ", ".join(details)),
        ("algo", _algo(config.algo)),
        *_other_models(config),
        ("lag", ", ".join(f"{name}={value}" for name, value in staleness if value is not None)),
    ]


def _algo(settings: AlgoSettings) -> str:
    method = settings.method
    if settings.loss_needs.pairs:
        margin = f", margin {method.preference_margin:g}" * (method.loss == "simpo")
        numbers = f"beta {method.preference_beta:g}{margin}"
        return f"{method.loss} loss ({numbers}) on pairs of a preferred and a rejected response"
    parts = [_advantages(settings), f"{method.loss} loss"]
    if method.proximal != "current":
        parts[-1] += f" (-{method.clip_low:g}, +{method.clip_high:g}, {method.proximal} proximal)"
    if method.proximal != "sampler":
        parts.append(f"correction: {settings.correction}")
    return ", ".join([*parts, method.aggregation])


def _advantages(settings: AlgoSettings) -> str:
    name = settings.method.advantage
    text = "no advantages from rewards" if name == "none" else f"{name} advantages"
    details = {
        f"gamma {settings.gamma:g}": name in RETURN_ADVANTAGES,
        f"lambda {settings.gae_lambda:g}": name == "gae",
        "against one more, greedy response": name == "remax",
        "whitened": settings.method.whiten,
    }
    said = ", ".join(detail for detail, applies in details.items() if applies)
    return f"{text} ({said})" if said else text


def _other_models(config: Config) -> Topics:
    """Name the reference with what it is for, and the critic."""
    algo, critic, needs, topics = config.algo, config.critic, needs_of(config), []
    if needs.has_reference:
        uses = [f"a KL of {algo.kl_coef:g} in the loss"] * bool(algo.kl_coef)
        uses += [f"a KL of {algo.kl_reward_coef:g} in the reward"] * bool(algo.kl_reward_coef)
        purpose = " and ".join(uses) or f"the {algo.method.loss} loss"
        topics.append(("algo", f"reference {algo.reference or config.model.path}, for {purpose}"))
    if needs.has_critic:
        warmup = f", alone for the first {critic.warmup_steps:,} steps" * bool(critic.warmup_steps)
        start = critic.path or config.model.path
        topics.append(("critic", f"{start} with a new value head, lr {critic.lr:g}{warmup}"))
    return topics


def _placement(config: Config) -> Topics:
    if config.run.launcher == "local":
        return [("nodes", "this machine; the learner takes the first devices")]
    nodes = [", ".join(map(_share, shares)) for shares in fewest_nodes(config)]
    return [(f"node {number}", text) for number, text in enumerate(nodes)]


def _share(share: NodeAllocation) -> str:
    last = share.first_rank + share.devices - 1
    ranks = f"ranks {share.first_rank}-{last}" if share.devices > 1 else f"rank {last}"
    return f"{share.team} ({ranks})"


def _estimate(checked: CheckedRun) -> dict[str, int]:
    needs = host_needs(checked.config, checked.model.architecture, checked.model.longest_prompt)
    return asdict(checked.memory) | {"node": needs.memory, "checkpoint": needs.checkpoint}


def _memory(checked: CheckedRun) -> Topics:
    config = checked.config
    gib = {name: f"{size / 2**30:,.1f} GiB" for name, size in _estimate(checked).items()}
    offload = f", and {gib['offloaded_optimizer']} of optimizer" * (
        checked.memory.offloaded_optimizer > 0
    )
    rank = "GPU" if config.run.device == "cuda" else "rank"
    lines = [
        f"estimated for each learner {rank}: {gib['learner_state']} of weights and optimizer, "
        f"and {gib['learner_activations']} of activations",
        f"estimated for each rollout {rank}: {gib['rollout_weights']} of weights, and up to "
        f"{gib['rollout_cache']} of cache",
        f"estimated on hosts: {gib['staged_weights']} of /dev/shm for each staged copy of the "
        f"weights (two at times), and {gib['published_weights']} for the learner to publish from",
        f"estimated on the host of each learner {rank}: {gib['checkpoint_copy']} while a "
        f"checkpoint of {gib['checkpoint']} is saved{offload}",
        f"estimated for the fullest node: {gib['node']} of host memory",
    ]
    if not config.replicas:
        del lines[1:3]
    if teacher_servers(config):
        lines.append("These estimates leave out the teacher's weights and cache.")
    return [("memory", line) for line in lines]
