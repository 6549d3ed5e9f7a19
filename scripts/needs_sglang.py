"""Exits with 0 if these asyncrl arguments need an SGLang that `./run` has to install."""

import importlib.util
import os
import sys

from asyncrl import ConfigError
from asyncrl.cli.arguments import config_from


def needs_sglang(command: str, *arguments: str) -> bool:
    if command not in ("train", "check", "eval", "slurm") or "--help" in arguments:
        return False
    try:
        rollout = config_from([word for word in arguments if not word.startswith("--")]).rollout
    except ConfigError:
        return False  # asyncrl itself will say what is wrong
    named = rollout.sglang_python or os.environ.get("ASYNCRL_SGLANG_PYTHON")
    return rollout.engine == "sglang" and not named and not importlib.util.find_spec("sglang")


sys.exit(0 if needs_sglang(*sys.argv[1:]) else 1)
