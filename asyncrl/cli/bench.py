"""`asyncrl bench` measures a config against a synchronous run, here or as a Slurm job."""

import json
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import Json, Settings, config_from
from asyncrl.errors import ConfigError, RunError


def bench(
    settings: Settings = None,
    steps: Annotated[
        int,
        typer.Option(min=2, metavar="N", help="Measure this many steps in each of the two runs."),
    ] = 8,
    warmup: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Run this many steps before measuring. The default is `staleness.max_lag` + 2.",
        ),
    ] = None,
    lengths: Annotated[
        str | None,
        typer.Option(
            metavar="LENGTHS",
            help="Take the response lengths from a past run's folder, a file, or quantiles such "
            "as `p50=470,p90=1000`. By default, both runs use the lengths that the model "
            "samples in the synchronous run.",
        ),
    ] = None,
    peak_tflops: Annotated[
        float | None,
        typer.Option(
            min=1e-3,
            max=1e6,
            metavar="X",
            help="Compute model FLOP utilisation against this peak rate of one GPU, in TFLOP/s. "
            "The default is the measured rate of a matrix multiplication.",
        ),
    ] = None,
    submit: Annotated[
        bool, typer.Option("--submit", help="Submit the benchmark as a Slurm job.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure how much faster the config trains than a synchronous run.

    The benchmark makes two short runs on the same devices and the same response lengths: one at
    `staleness.max_lag=0`, and one as configured. You can then give its folder to
    `asyncrl plan --costs`. It does not cover `asyncrl sft`.

    Example:

        asyncrl bench my.yaml run.dir=runs/pilot --steps 20
    """
    given = config_from(settings, mode=None)
    if given.is_supervised:
        raise ConfigError("bench does not cover asyncrl sft, which has no sampling to overlap.")
    if submit and as_json:
        raise ConfigError("--json cannot go with --submit. The job writes bench.json.")

    import msgspec

    from asyncrl.commands import bench as benchmark
    from asyncrl.commands.bench.show import as_text
    from asyncrl.commands.plan.workload import draw_workload

    config = benchmark.for_benchmark(given)
    request = benchmark.BenchOptions(
        *benchmark.window_of(config, steps, warmup),
        peak_flops=peak_tflops and peak_tflops * 1e12,
        shapes=draw_workload(config, lengths, prompt_tokens=0) if lengths else [],
    )
    if submit:
        from asyncrl.cli.slurm import submit_job

        submit_job(config, bench_request=msgspec.json.encode(request))
        print(f"Its result will be {Path(str(config.run.dir)) / 'bench.json'}")
        return
    try:
        result = benchmark.bench(config, request)
    except KeyboardInterrupt:
        raise RunError("Interrupted.") from None
    print(json.dumps(result, indent=2) if as_json else as_text(result))
