"""`asyncrl plan` gathers costs and response lengths, and prints the simulation's forecast."""

import json
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import Json, Settings, config_from
from asyncrl.config.distillation import teacher_devices
from asyncrl.errors import ConfigError
from asyncrl.launch.placement import devices_of
from asyncrl.records.folder import runs_at


def plan(
    costs: Annotated[
        str,
        typer.Option(
            metavar="COSTS",
            help="Take the speed of sampling and training from the folder of a past run or "
            "benchmark, from a JSON file, or from estimates for a GPU: `a100`, `h20`, "
            "`h100`, `h200` or `b200`.",
        ),
    ],
    settings: Settings = None,
    lengths: Annotated[
        str | None,
        typer.Option(
            metavar="LENGTHS",
            help="Take the response lengths from a past run's folder, a file with one group's "
            "lengths on each line, or quantiles such as `p50=470,p90=1000`. This "
            "option is required unless `--costs` names a run or a benchmark.",
        ),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=16384,
            metavar="N",
            help="Divide this many GPUs between sampling and training, less those of a teacher. "
            "The default is the number that the config uses.",
        ),
    ] = None,
    prompt_tokens: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="N",
            help="Assume prompts of this many tokens, unless the lengths come from a past run.",
        ),
    ] = 256,
    in_full: Annotated[
        bool,
        typer.Option("--all", help="Also list every combination of settings that was simulated."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Recommend a GPU split and staleness settings by simulating the run.

    The simulation needs no GPU. It tries ways to divide the GPUs between sampling and training, and
    the last line of its output has the overrides to train with. It does not cover `asyncrl sft`.

    Examples:

        asyncrl plan my.yaml --gpus 64 --costs runs/pilot
        asyncrl plan my.yaml --costs h100 --lengths p50=470,p90=1000
    """
    config = config_from(settings, mode=None)
    if config.is_supervised:
        raise ConfigError("plan does not cover asyncrl sft, which has no sampling to balance.")
    if lengths is None and not runs_at(Path(costs).expanduser()):
        raise ConfigError(
            "Give --lengths: a past run, a file, or quantiles such as p50=470,p90=1000."
        )

    import msgspec

    from asyncrl.commands.plan import show
    from asyncrl.commands.plan.costs import GPUS
    from asyncrl.commands.plan.host import host_warnings
    from asyncrl.commands.plan.memory import LearnerFit
    from asyncrl.commands.plan.omissions import not_counted
    from asyncrl.commands.plan.search import forecast
    from asyncrl.commands.plan.sources import find_costs
    from asyncrl.commands.plan.workload import draw_workload

    found, origin = find_costs(config, costs)
    workload = draw_workload(config, lengths or costs, prompt_tokens)
    gpus = gpus or devices_of(config)
    fit = LearnerFit.of(config, GPUS.get(costs.lower()), max(shape.prompt for shape in workload))
    result = forecast(config, found, workload, gpus, fit)
    warnings = host_warnings(config, found.fetch_s, result.recommended)
    omissions, teachers = not_counted(config, found), teacher_devices(config)
    if as_json:
        about = {"costs": msgspec.to_builtins(found), "costs_origin": origin, "warnings": warnings}
        about |= {"teacher_gpus": teachers, "not_counted": omissions}
        print(json.dumps(about | show.as_json(result), indent=2))
        return
    drawn = [length for shape in workload for length in shape.lengths]
    of_teachers = f", with {teachers} of them for the teacher" if teachers else ""
    basis = [
        f"Simulated, on {gpus:,} GPUs{of_teachers}. Costs are {origin}.",
        f"Responses have {sum(drawn) / len(drawn):,.0f} tokens on average, and up to "
        f"{max(drawn):,} (rollout.max_new_tokens={config.rollout.max_new_tokens}).",
        *omissions,
        *(f"Warning: {warning}" for warning in warnings),
    ]
    print("\n".join(show.as_text(config, result, basis, in_full)))
