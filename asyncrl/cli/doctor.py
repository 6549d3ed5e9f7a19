"""`asyncrl doctor` runs its checks here or as a Slurm job, and prints the findings."""

import contextlib
import json
import sys
from typing import Annotated

import typer

from asyncrl.cli.arguments import Json, Settings, config_from
from asyncrl.errors import RunError


def doctor(
    settings: Settings = None,
    submit: Annotated[
        bool,
        typer.Option(
            "--submit",
            help="Run the checks in a Slurm job of the run's size, and wait for the result.",
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Test whether this machine or a cluster can run a config.

    The doctor checks packages, devices, network, memory and disk. It then rehearses the run with
    the config's parallelism and a small random model: it samples, trains, publishes weights, saves
    a checkpoint, resumes and exports. It exits with 1 if any check fails.

    Examples:

        asyncrl doctor my.yaml
        asyncrl doctor my.yaml slurm.partition=gpu --submit
    """
    given = config_from(settings)

    from asyncrl.commands import doctor as checks
    from asyncrl.commands.doctor.findings import Finding, as_line, as_report
    from asyncrl.commands.doctor.job import submit_and_wait

    def show(finding: Finding) -> None:
        print(as_line(finding), flush=True)

    try:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            config = checks.with_own_folder(given)
            if submit:
                report = submit_and_wait(config)
                for check in report["checks"]:
                    show(Finding(**check))
            else:
                case = checks.begin_examination(config, in_job=False)
                checks.check_layout(case)
                if (folder := checks.make_own_folder(case)).ok:
                    report = checks.doctor(case, checks.examine_machines(case), show)
                else:
                    show(folder)
                    report = as_report([folder], str(case.folder))
    except KeyboardInterrupt:
        raise RunError("Interrupted.") from None
    if as_json:
        print(json.dumps(report, indent=2))
    if failed := [check["name"] for check in report["checks"] if not check["ok"]]:
        raise RunError(f"These checks failed: {', '.join(failed)}. Any that need them did not run.")
