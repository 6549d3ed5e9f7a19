"""From `reward.fn` to a function of a response and its row."""

import asyncio
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.rewards import math_answer

BUILT_IN = {"math": math_answer.compute_score}
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

Reward = Callable[[str, dict[str, Any]], float]


def resolve_reward(name: str) -> str:
    """The same reward, named so that it does not depend on the working directory."""
    if name in BUILT_IN:
        return name
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function:
        raise ConfigError(f"reward.fn must be {', '.join(BUILT_IN)} or file.py:function: {name}.")
    return f"{Path(file).expanduser().resolve()}:{function}"


def load_reward(name: str) -> Reward:
    function = BUILT_IN.get(name) or _import_function(name)
    wanted = _wanted_arguments(function, name)

    def reward(response: str, reference: dict[str, Any]) -> float:
        available = reference | {"solution_str": response}
        result: Any = function(**{key: available[key] for key in wanted})
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        score = result.get("score") if isinstance(result, dict) else result
        if not hasattr(score, "__float__"):
            raise TypeError(f"{name} returned {result!r}, not a number or a dict with a score")
        return float(score)  # type: ignore[arg-type]

    return reward


def _import_function(name: str) -> Callable[..., Any]:
    file, _, function_name = name.rpartition(":")
    if not Path(file).is_file():
        raise ConfigError(f"reward.fn: there is no file {file}.")
    spec = importlib.util.spec_from_file_location("asyncrl_user_reward", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(Path(file).parent) not in sys.path:
        sys.path.append(str(Path(file).parent))  # the file may import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"reward.fn: importing {file} raised {error!r}.") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ConfigError(f"reward.fn: {file} has no function {function_name}.")
    return function


def _wanted_arguments(function: Callable[..., Any], name: str) -> list[str]:
    signature = inspect.signature(function)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    wanted = [key for key in VERL_ARGUMENTS if takes_any or key in signature.parameters]
    try:
        signature.bind(**dict.fromkeys([*wanted, "solution_str"]))
    except TypeError as error:
        raise ConfigError(
            f"reward.fn: {name} must take ({', '.join(VERL_ARGUMENTS)}) by keyword: {error}."
        ) from None
    return wanted
