"""`asyncrl doctor` proves a machine or an allocation in minutes, before a run spends days on it."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.commands.doctor.devices import examine_devices
from asyncrl.commands.doctor.findings import Finding, across_hosts, as_report, attempt
from asyncrl.commands.doctor.machine import check_packages, examine_machine
from asyncrl.commands.doctor.miniature import about_other_models, make_miniature
from asyncrl.commands.doctor.rehearsal import rehearse
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.launch.local import visible_gpus
from asyncrl.launch.preflight.hosts import HostNeeds, host_needs
from asyncrl.launch.preflight.resolve import new_name, resolve_device, resolve_names
from asyncrl.launch.ray.connect import connected, on_every_node
from asyncrl.learner.check import check_learner
from asyncrl.models.architecture import check_tensor_parallel
from asyncrl.models.source import ModelSource, open_source
from asyncrl.records.files import write_atomically
from asyncrl.records.folder import RunFolder

RESULT = "doctor.json"
# If one of these fails, the later checks could only fail for the same reason.
PREREQUISITES = {"nodes", "packages", "sglang", "/dev/shm", "run folder", "devices", "all-reduce"}


@dataclass(frozen=True)
class Examination:
    """An examination holds what the doctor is to prove: a config, its model and their needs."""

    config: Config  # the resolved settings, with the doctor's own folder as run.dir
    source: ModelSource  # the model without its weights, which the doctor never needs
    needs: HostNeeds
    in_job: bool

    @property
    def folder(self) -> Path:
        return Path(str(self.config.run.dir))


def with_own_folder(given: Config) -> Config:
    """Return a copy of the config whose `run.dir` is a new folder for the doctor.

    That folder lies inside the given `run.dir`, so that the checks meet the run's own file system.
    """
    config = given.model_copy(deep=True)
    config.run.dir = str(Path(given.run.dir or "runs") / ".doctor" / f"doctor-{new_name()}")
    return resolve_names(config, data=False)


def begin_examination(given: Config, in_job: bool) -> Examination:
    """Resolve the config's device and read its model's shape, to begin an examination."""
    config = given.model_copy(deep=True)
    resolve_device(config, in_job or bool(config.cluster.address or visible_gpus()))
    source = open_source(config.model, layers=config.learner.layers)
    return Examination(config, source, host_needs(config, source.architecture), in_job)


def check_layout(case: Examination) -> None:
    """Raise ConfigError for a layout that cannot work anywhere, which is no machine's fault."""
    config, model = case.config, case.source.architecture
    check_learner(config, model)
    check_tensor_parallel(model, "rollout.tensor_parallel", config.rollout.tensor_parallel)
    if config.cluster.address is not None and config.run.launcher != "ray":
        raise ConfigError("cluster.address is set, but run.launcher is not ray.")


def make_own_folder(case: Examination) -> Finding:
    """Create and lock the doctor's folder. No other check can go ahead without it."""

    def make() -> str:
        with RunFolder(case.folder).lock():
            return f"The doctor works in {case.folder}."

    return attempt("run folder", make)


def examine_machines(case: Examination) -> list[Finding]:
    """Check this machine, or each node of the Ray cluster that the settings name."""
    config, folder = case.config, RunFolder(case.folder)
    with folder.lock() as lock:
        arguments = (config, case.needs, Path(lock.name))
        if config.cluster.address is None:
            return across_hosts(examine_machine(*arguments))
        if not (packages := attempt("packages", lambda: check_packages(config, False))).ok:
            return [packages]  # perhaps Ray itself is missing
        try:
            with connected(config, folder):
                by_node = on_every_node(config, examine_machine, *arguments)
        except ConfigError as error:
            return [Finding("nodes", False, str(error))]
        return across_hosts(pair for pairs in by_node for pair in pairs)


def doctor(
    case: Examination,
    of_machines: list[Finding],
    show: Callable[[Finding], None],
    wait_for_nodes: Callable[[], Finding] | None = None,
) -> dict[str, Any]:
    """Run the checks that follow those of the machines, and write and return the report."""
    findings = []
    work = Path(tempfile.mkdtemp(dir=case.folder, prefix="work-"))
    for finding in _examine(case, of_machines, work, wait_for_nodes):
        findings.append(finding)
        show(finding)
    report = as_report(findings, str(case.folder))
    if report["ok"]:  # after a failure, the logs are kept
        shutil.rmtree(work)
    write_atomically(case.folder / RESULT, json.dumps(report, indent=2).encode())
    return report


def _examine(
    case: Examination,
    of_machines: list[Finding],
    work: Path,
    wait_for_nodes: Callable[[], Finding] | None,
) -> Iterator[Finding]:
    config, model = case.config, case.source.architecture
    stages = [
        lambda: of_machines,
        lambda: [wait_for_nodes()] if wait_for_nodes else [],
        lambda: examine_devices(config, model, RunFolder(work / "devices"), case.in_job),
    ]
    for stage in stages:
        yield from (findings := stage())
        if any(not finding.ok and finding.name in PREREQUISITES for finding in findings):
            return
    small = make_miniature(config, case.source, work)
    yield from rehearse(small, work / "run.log", about_other_models(config))
