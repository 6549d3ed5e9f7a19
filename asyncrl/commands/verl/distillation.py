"""This module converts verl's on-policy distillation: its teachers and its loss."""

import re

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.data import inspect_files
from asyncrl.commands.verl.overrides import ACTOR, Overrides

LOSS = "distillation.distillation_loss"
TEACHER_PATH = re.compile(r"(distillation\.(?:teacher_model|teacher_models\.[^.]+))\.model_path")
USUAL_TEACHER = "distillation.teacher_models.teacher_model"
# These modes have the gradient of our per-token advantage, by the value of use_policy_gradient.
SAME_GRADIENT = {True: ("k1", "kl"), False: ("k2", "mse")}


def convert_distillation(given: Overrides, result: Conversion) -> bool:
    """Set the teachers and their coefficient. Return whether they are the only signal."""
    if not given.switch("distillation.enabled") or not _convert_teachers(given, result):
        return False
    is_advantage = given.switch(f"{LOSS}.use_policy_gradient")
    if not given.take_if(f"{LOSS}.loss_mode", *SAME_GRADIENT[is_advantage]):
        mode = given.text(f"{LOSS}.loss_mode", default="k3")
        result.mark(
            "asyncrl distils by the reverse KL as an advantage, which is verl's loss_mode=k1 with "
            f"use_policy_gradient=True. The script has {mode} with {is_advantage}."
        )
    given.ignore(f"{LOSS}.topk", f"{LOSS}.log_prob_min_clamp")  # Only a top-k loss reads these.
    if not is_advantage:
        given.ignore(f"{LOSS}.clip_ratio*", f"{LOSS}.policy_loss_mode")
    if not given.switch(f"{LOSS}.use_task_rewards", default=True):
        given.ignore(f"{LOSS}.distillation_loss_coef")
        return True
    result.set("algo.teacher_coef", given.number(f"{LOSS}.distillation_loss_coef"))
    given.take_if(f"{LOSS}.policy_loss_mode", "vanilla")
    for side in ("", "_low", "_high"):
        given.number(f"{LOSS}.clip_ratio{side}")
    result.note(
        "verl adds two losses, each with its own clips. Here the teacher's term is added to the "
        "reward's advantage, and the actor's loss and clips apply to the sum."
    )
    return False


def convert_distillation_alone(given: Overrides, result: Conversion) -> None:
    """Set the loss of a run without task rewards, in which verl drops the actor's own loss."""
    given.ignore(*(f"{ACTOR}.{name}" for name in ("clip_ratio*", "policy_loss.*", "*kl_loss*")))
    given.ignore(f"{ACTOR}.entropy_coeff", "algorithm.*kl_*", "algorithm.adv_estimator")
    given.ignore("algorithm.gamma", "algorithm.lam", "algorithm.norm_adv_*", "critic.*")
    result.set("algo.advantage", "none")
    if not given.peek(f"{LOSS}.use_policy_gradient"):
        return result.set("algo.loss", "pg")
    given.take_if(f"{LOSS}.policy_loss_mode", "vanilla")
    given.number(f"{LOSS}.clip_ratio")  # The two sides have defaults of their own, which win.
    result.set("algo.loss", "ppo")
    for side in ("low", "high"):
        result.set(f"algo.clip_{side}", given.number(f"{LOSS}.clip_ratio_{side}", default=0.2))


def _convert_teachers(given: Overrides, result: Conversion) -> bool:
    """Set the run's teacher or each source's, and return whether there is any."""
    sections = [found[1] for key in given.left if (found := TEACHER_PATH.fullmatch(key))]
    if len(sections) > 1 and USUAL_TEACHER in sections:  # verl drops it beside any other
        sections.remove(USUAL_TEACHER)
        given.ignore(f"{USUAL_TEACHER}.*")
    paths = {given.text(f"{name}.key"): given.text(f"{name}.model_path") for name in sections}
    teachers = {key: path for key, path in paths.items() if path}
    column = given.text("distillation.teacher_key", default="data_source")
    if not teachers:
        result.mark("The script distils, and gives no teacher's model_path. Set algo.teacher.")
    elif len(teachers) > 1 and (sources := _with_teachers(result, teachers, column)):
        result.set("data.train", sources)
    else:
        result.set("algo.teacher", next(iter(teachers.values())))
        if len(teachers) > 1:
            listed = ", ".join(f"{path} for {key}" for key, path in teachers.items())
            result.mark(
                f"verl chooses a teacher by each row's {column} ({listed}), and the training "
                "files could not be read or mix those. This config has only the first teacher. "
                "Give each teacher's rows a source of data.train, with its own teacher."
            )
    if teachers:
        _convert_servers(given, result, sections)
    return bool(teachers)


def teacher_gpus(result: Conversion) -> int:
    """Count the GPUs of the teachers that the converted config serves."""
    each: int = result.get("teacher.replicas", 0) * result.get("teacher.tensor_parallel", 0)
    return _count_teachers(result) * each


def _count_teachers(result: Conversion) -> int:
    return len({x["teacher"] for x in result.get("data.train") if isinstance(x, dict)}) or 1


def _convert_servers(given: Overrides, result: Conversion, sections: list[str]) -> None:
    """Divide verl's pool of GPUs for teachers evenly, since all servers have one size here."""
    sizes = [f"{name}.inference.tensor_model_parallel_size" for name in sections]
    ranks = max(given.whole(key, default=2) for key in sizes)
    pools = ("distillation", "distillation.teacher_model")
    nodes = given.whole(*(f"{pool}.nnodes" for pool in pools), default=0, least=0)
    per_node = given.whole(*(f"{pool}.n_gpus_per_node" for pool in pools), default=8, least=0)
    result.set("teacher.tensor_parallel", ranks)
    result.set("teacher.replicas", max(1, nodes * per_node // ranks // _count_teachers(result)))
    result.note(f"SGLang serves the teachers on {teacher_gpus(result)} more GPUs.")


def _with_teachers(
    result: Conversion, teachers: dict[str, str], column: str
) -> list[dict[str, str]] | None:
    """Return the training files as sources with teachers, if each file has a single teacher."""
    files, sources = result.get("data.train"), []
    for file in [files] if isinstance(files, str) else files:
        data = inspect_files(file, column)
        paths = {teachers.get(key) for key in data.sources} if data else set()
        if len(paths) != 1 or not (path := paths.pop()):
            return None
        sources.append({"path": file, "teacher": path})
    return sources
