"""This module checks that each teacher can score the policy's tokens, and fetches its weights."""

import contextlib
from collections.abc import Iterator

from asyncrl.config import Config
from asyncrl.config.distillation import (
    as_teachers_engine,
    can_estimate_kl,
    teacher_for,
    teacher_servers,
    teachers_of,
)
from asyncrl.config.schema import Mode, ModelSettings
from asyncrl.config.task import EvalSet
from asyncrl.config.teacher import SERVING, is_served, public_name
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.prompts import PreparedTask
from asyncrl.launch.preflight.sglang_server import check_sglang_server
from asyncrl.models.architecture import family_of
from asyncrl.models.source import (
    ModelSource,
    check_weights,
    fetch_weights,
    has_weights,
    open_source,
)
from asyncrl.role import TeacherFacts
from asyncrl.rollout.engines.sglang.options import SPARE_CONTEXT

CheckedTeacher = tuple[TeacherFacts, list[str]]  # The list holds warnings.


def check_teachers(
    config: Config, policy: ModelSource, task: PreparedTask, purpose: str
) -> tuple[dict[str, TeacherFacts], list[str]]:
    """Return what the roles must know of each teacher, and warnings. Raise `ConfigError`."""
    found, warnings = {}, _check_settings(config)
    for teacher in teachers_of(config):
        with _naming(teacher):
            needed = _longest_sequence(config, task, teacher)
            if is_served(teacher):
                found[teacher], doubts = _check_model(config, teacher, policy, needed, purpose)
            else:
                from asyncrl.launch.preflight.teacher_url import examine_server

                must_answer = purpose in ("train", "eval")
                found[teacher], doubts = examine_server(config, teacher, policy, must_answer)
                _check_context(found[teacher].context_length, needed)
        warnings += [f"The teacher {public_name(teacher)}: {doubt}" for doubt in doubts]
    return found, warnings


@contextlib.contextmanager
def _naming(teacher: str) -> Iterator[None]:
    """The checks of a model name the policy's settings, which are not at fault here."""
    try:
        yield
    except ConfigError as error:
        problem = str(error).removeprefix("model.path: ")
        for key in SERVING:
            problem = problem.replace(f"rollout.{key}", f"teacher.{key}")
        raise ConfigError(f"The teacher {public_name(teacher)}: {problem}") from None


def _check_settings(config: Config) -> list[str]:
    if config.mode not in (Mode.TRAIN, Mode.EVALUATE):
        return []
    chosen = config.teacher.model_dump(exclude_defaults=True)
    if chosen and config.mode is Mode.TRAIN and not teachers_of(config):
        raise ConfigError("The teacher section is set, but algo.teacher is not.")
    for key in [key for key in SERVING if key in chosen and config.mode is Mode.TRAIN]:
        if not teacher_servers(config):
            raise ConfigError(f"teacher.{key} is set, but every teacher is a URL.")
    for key in ("tensor_parallel", "sglang_args"):
        if key in chosen and teacher_servers(config) and config.rollout.engine != "sglang":
            raise ConfigError(f"teacher.{key} needs rollout.engine=sglang.")
    return [
        f"The evaluation on {each.label} has no kl/teacher, because that needs temperature 1 and "
        "top-p 1. Set eval.temperature=1 to get it."
        for each in config.data.eval_sets(config.eval)
        if config.teacher_of(each) and not can_estimate_kl(each)
    ]


def _longest_sequence(config: Config, task: PreparedTask, teacher: str) -> int:
    """Count the tokens of the longest sequence that a teacher may get, and refuse images."""
    longest = 0
    for each, prepared in zip(config.tasks(), task.train + task.eval, strict=True):
        if teacher_for(config, each) != teacher:
            continue
        if prepared.image_rows:
            raise ConfigError(f"it can be given only text, and {each.source.label} has images.")
        is_measured = not (each.env.driver or prepared.untokenised)
        prompt = prepared.longest if is_measured else task.model.longest_prompt
        own_limit = each.source.max_new_tokens if isinstance(each.source, EvalSet) else None
        longest = max(longest, prompt + (own_limit or config.rollout.max_new_tokens))
    return longest


def _check_context(context: int, needed: int) -> None:
    if needed > context:
        raise ConfigError(
            f"it takes {context:,} tokens, and a prompt with its response may have {needed:,}. "
            "Lower rollout.max_new_tokens, or skip long prompts with data.max_prompt_tokens."
        )


def _check_model(
    config: Config, teacher: str, policy: ModelSource, needed: int, purpose: str
) -> CheckedTeacher:
    settings, on_sglang = ModelSettings(path=teacher), config.rollout.engine == "sglang"
    source, warnings = open_source(settings), []
    if source.folders.adapter:
        raise ConfigError("it is an adapter. Name a model into which the adapter is merged.")
    _check_vocabulary(source.tokenizer.get_vocab(), policy.tokenizer.get_vocab())
    model = source.architecture
    context = model.context_length - SPARE_CONTEXT * on_sglang
    _check_context(context, needed)
    if on_sglang:
        warnings += check_sglang_server(as_teachers_engine(config), source, purpose)
    if purpose != "check":
        fetch_weights(settings, source)
    elif has_weights(source):
        check_weights(settings, source)
    else:
        warnings.append("its weights are not here, and so are not checked.")
    attention = "" if on_sglang else _choose_attention(source)
    shares = family_of(model).shares_prefixes
    folder = str(source.folder)
    return TeacherFacts(model.vocab_size, context, folder, attention, shares), warnings


def _check_vocabulary(own: dict[str, int], policys: dict[str, int]) -> None:
    """Only the tokenizers are compared, so the embeddings may have other numbers of spare rows."""
    differing = sorted(x for x in own.keys() | policys.keys() if own.get(x) != policys.get(x))
    if differing:
        token = differing[0]
        raise ConfigError(
            f"it has another vocabulary than model.path, with {len(differing):,} tokens that "
            f"differ. For example, the id of {token!r} is {own.get(token, 'missing')} in the "
            f"teacher, and {policys.get(token, 'missing')} in the policy."
        )


def _choose_attention(source: ModelSource) -> str:
    """Return the fastest attention with which a miniature of the model equals transformers."""
    from asyncrl.models.miniature import make_miniature
    from asyncrl.models.parity import choose_learner_attention
    from asyncrl.models.shrinking import Shrinking

    miniature = make_miniature(source.hf_config, source.architecture, Shrinking(2, 1))
    return choose_learner_attention(miniature)[0]
