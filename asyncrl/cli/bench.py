"""The arguments of `asyncrl bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.cli.arguments import Json, Settings, config_from
from asyncrl.errors import ConfigError, RunError


def bench(
    settings: Settings = None,
    steps: Annotated[int, typer.Option(min=2, help="To measure, in each of the two runs.")] = 8,
    warmup: Annotated[
        int | None, typer.Option(min=1, help="Steps left out first. By default, max_lag + 2.")
    ] = None,
    lengths: Annotated[
        str | None,
        typer.Option(
            help="The response lengths: a past run, a file or quantiles, as for `plan`. "
            "By default, those that the model samples in the synchronous run."
        ),
    ] = None,
    peak_tflops: Annotated[
        float | None,
        typer.Option(min=1e-3, max=1e6, help="Of one GPU. By default, its measured matmul rate."),
    ] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run it as a Slurm job.")] = False,
    as_json: Json = False,
) -> None:
    """Measure throughput at `max_lag=0` and as configured, on the same response lengths."""
    given = config_from(settings)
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
