"""This module converts verl's reward, its length penalty, and the filter on groups."""

import re
from typing import Any

from asyncrl.commands.verl.conversion import Conversion
from asyncrl.commands.verl.data import TrainingData
from asyncrl.commands.verl.entry import VerlTrainer
from asyncrl.commands.verl.overrides import Overrides

# verl chooses its built-in reward by a row's data_source. These two kinds grade a maths answer.
PLUS_OR_MINUS_ONE = re.compile(r"math|math_dapo|math_dapo_reasoning|aime.*")
ONE_OR_ZERO = re.compile(
    r"openai/gsm8k|lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500|numina_.*"
)
MANAGERS = {name: name for name in ("naive", "prime", "dapo", "batch")}
BUFFERS = (
    "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.reward_kwargs.overlong_buffer_cfg",
    "reward_model.overlong_buffer",
)
MODEL_SWITCHES = ("reward_model.enable", "reward.reward_model.enable")
LIMITS = ("reward.reward_kwargs.max_resp_len", "reward_model.reward_kwargs.max_resp_len")

RewardEntry = dict[str, Any]  # an entry of reward.fn


def convert_reward(
    given: Overrides, result: Conversion, trainer: VerlTrainer, data: TrainingData | None
) -> None:
    """Set `reward` and `filter`."""
    keys = ("reward_model.reward_manager", "reward.reward_manager.name", "reward_manager.name")
    manager = given.choice(
        *keys, among=MANAGERS, default="dapo" if trainer.is_dapo_recipe else None
    )
    penalty = _overlong(given, result, manager)
    main = _own_function(given, manager) or _reward_model(given, result)
    if main is None:
        given.text("data.reward_fn_key")
        main = _built_in(result, data, has_penalty=penalty is not None)
    if penalty is None and main.keys() <= {"fn", "args"}:
        result.set("reward.fn", main["fn"])
        result.set("reward.args", main.get("args"))
    else:
        result.set("reward.fn", [main, penalty] if penalty else [main])
    if not given.peek(*MODEL_SWITCHES):
        given.switch(*MODEL_SWITCHES)
        given.ignore("reward.reward_model.*", "reward_model.model.*", "reward_model.rollout.*")
    _convert_filter(given, result, main["fn"], has_penalty=penalty is not None)


def _own_function(given: Overrides, manager: str | None) -> RewardEntry | None:
    sections = ("custom_reward_function", "reward.custom_reward_function")
    path = given.text(*(f"{section}.path" for section in sections))
    if path is None:
        given.ignore("*custom_reward_function.name", "*custom_reward_function.reward_kwargs.*")
        return None
    name = given.text(*(f"{section}.name" for section in sections), default="compute_score")
    path = path[len("pkg://") :].replace("/", ".") if path.startswith("pkg://") else path
    term: RewardEntry = {"fn": f"{path.removeprefix('file://')}:{name}"}
    holders = [*sections, *["reward", "reward_model"] * (manager == "batch")]
    for section in holders:
        if arguments := given.take_below(f"{section}.reward_kwargs"):
            term["args"] = term.get("args", {}) | arguments
    return term | {"batch": "group"} if manager == "batch" else term


def _reward_model(given: Overrides, result: Conversion) -> RewardEntry | None:
    paths = ("reward_model.model.path", "reward.reward_model.model_path")
    if not (given.peek(*MODEL_SWITCHES) is True and (path := given.text(*paths))):
        return None
    given.switch(*MODEL_SWITCHES)
    result.note(
        "The reward model runs in each replica's reward workers, on the CPU unless "
        "reward.args.device says otherwise. verl serves it on GPUs."
    )
    return {"fn": "model", "args": {"path": path}}


def _built_in(result: Conversion, data: TrainingData | None, has_penalty: bool) -> RewardEntry:
    """Return `math` in place of verl's built-in rewards, at their scale where that matters."""
    result.note(
        "reward.fn = math stands in for verl's built-in maths rewards. It finds and compares "
        "answers by its own rules, which accept more formats."
    )
    if data and data.sources:
        sources = data.sources
    elif re.search(r"dapo|aime", str(result.get("data.train")), re.IGNORECASE):
        sources = {"math_dapo"}
        result.note("No data_source could be read here. By the file's name, it is math_dapo.")
    else:
        sources = set()
        result.note("No data_source could be read here, so make sure that the task is maths.")
    signed = {source for source in sources if PLUS_OR_MINUS_ONE.fullmatch(source)}
    if others := sorted(name for name in sources - signed if not ONE_OR_ZERO.fullmatch(name)):
        result.mark(
            f"The training data has the data_source {', '.join(others[:5])}, whose reward in verl "
            "is not one of its maths rewards. Set reward.fn to your own function, or give each "
            "source of data.train a reward section of its own."
        )
    is_alone = not has_penalty and not result.get("algo.kl_reward_coef")
    if is_alone and result.get("algo.advantage", "grpo") in ("grpo", "none"):
        return {"fn": "math"}  # that advantage, like a ranking, is the same at any scale
    if (signed and signed != sources) or (has_penalty and not sources):
        result.mark(
            "verl's reward is +1 or -1 for a data_source such as math_dapo, and 1 or 0 for others, "
            "and the training data is mixed or could not be read. The weight of math in reward.fn "
            "is 2, for the first kind. Make it 1 for the second."
        )
    elif not signed:
        return {"fn": "math"}
    result.note(
        "math has the weight 2, so that it gives 2 or 0 where verl's math_dapo gives +1 or -1. The "
        "ranking of responses and their advantages are verl's, and logged rewards are 1 higher."
    )
    if result.get("algo.gamma", 1) < 1 or result.get("algo.gae_lambda", 1) < 1:
        result.mark(
            "math gives 2 or 0 where verl's math_dapo gives +1 or -1, and with a gamma or lam "
            "below 1 that offset changes the advantages. Set reward.fn to your own function."
        )
    return {"fn": "math", "weight": 2.0}


def _overlong(given: Overrides, result: Conversion, manager: str | None) -> RewardEntry | None:
    def named(name: str) -> list[str]:
        return [f"{buffer}.{name}" for buffer in BUFFERS]

    if manager not in ("dapo", None) or not given.switch(*named("enable")):
        given.ignore(*named("len"), *named("penalty_factor"), *LIMITS)
        given.ignore(*named("enable") if manager not in ("dapo", None) else [])
        return None
    if manager is None:
        result.mark(
            "The script enables the overlong penalty, which verl applies only with the dapo reward "
            "manager, and does not choose that one. reward.fn has the penalty, so remove its "
            "overlong entry to train as verl would."
        )
    longest = result.get("rollout.max_new_tokens")
    length = given.whole(*named("len"))
    factor = given.number(*named("penalty_factor"), default=1.0)
    limit = given.whole(*LIMITS, default=longest)
    if length is None:
        if not given.has(*named("len")):
            result.mark("The script enables the overlong penalty, and does not give its len.")
        return None
    # Our penalty ends at the longest response. This one starts and falls as verl's does.
    buffer = longest - (limit - length)
    args = {"buffer": buffer, "factor": factor * buffer / length}
    return {"fn": "overlong", "args": args} if buffer > 0 else None


def _convert_filter(given: Overrides, result: Conversion, main: str, has_penalty: bool) -> None:
    if not given.switch("algorithm.filter_groups.enable"):
        return given.ignore("algorithm.filter_groups.metric")
    metric = given.text("algorithm.filter_groups.metric", default="reward")
    name = main.rpartition(":")[2]
    result.set("filter.keep", "varied")
    if metric in ("reward", "seq_reward", "seq_final_reward"):
        return
    if metric == "score" or (metric == "acc" and main == "math"):
        result.set("filter.score", name if has_penalty else None)
    elif metric == "acc":  # verl adds this key itself if the function returns a bare number
        result.set("filter.score", name if has_penalty else None)
        result.note(
            f"The filter judges by the score of {name}. If that returns an acc of its own, set "
            f"filter.score to {name + '/' if has_penalty else ''}acc."
        )
    else:
        result.set("filter.score", f"{name}/{metric}" if has_penalty else metric)
