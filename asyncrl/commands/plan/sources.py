"""`--costs` names where the costs come from: a GPU, a past run or benchmark, or a file."""

from pathlib import Path

import msgspec

from asyncrl.commands.plan.costs import GPUS, Costs, estimate_costs
from asyncrl.commands.plan.fit import fit_costs
from asyncrl.commands.plan.passes import passes_of
from asyncrl.config import Config, load_config
from asyncrl.errors import ConfigError
from asyncrl.models.source import open_architecture
from asyncrl.records.folder import runs_at


def find_costs(config: Config, source: str) -> tuple[Costs, str]:
    """Return the costs that `--costs` names, and a phrase that says how far to trust them."""
    path = Path(source).expanduser()
    if (gpu := GPUS.get(source.lower())) and not path.exists():
        costs = estimate_costs(config, open_architecture(config.model, config.learner.layers), gpu)
        return costs, f"estimated from the model's shape and the {source.upper()}'s data sheet"
    if runs := runs_at(path):
        past = load_config(runs[0].config)
        ours, theirs = _what_costs_depend_on(config), _what_costs_depend_on(past)
        other = [key for key in ours if ours[key] != theirs[key]]
        caveat = f", which had another {' and '.join(other)}: they may not apply" if other else ""
        return fit_costs(*runs), f"fitted to the run {path}{caveat}"
    try:
        found = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        return msgspec.convert(found.get("costs", found), Costs), f"read from {path}"
    except OSError:
        raise ConfigError(
            f"--costs is a run, a JSON file or one of {', '.join(GPUS)}, not {source}."
        ) from None
    except ValueError as error:
        raise ConfigError(f"--costs: {path} does not hold costs: {error}.") from None


def _what_costs_depend_on(config: Config) -> dict[str, object]:
    learner = config.learner
    return {
        "model": Path(config.model.path).name,
        "engine": (config.rollout.engine, config.rollout.tensor_parallel),
        "learner layout": (
            learner.tensor_parallel,
            learner.pipeline_parallel,
            learner.context_parallel,
        ),
        "number of passes": passes_of(config),
    }
