"""The doctor's Slurm job has three sides: the login node's, each node's, and the driver's."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import msgspec

from asyncrl.commands.doctor import RESULT, begin_examination, check_layout, doctor, make_own_folder
from asyncrl.commands.doctor.findings import Finding, across_hosts, as_line, as_report, attempt
from asyncrl.commands.doctor.machine import examine_machine, examine_packages
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.hosts import HostNeeds
from asyncrl.launch.preflight.portable import for_a_job, host_memory_of
from asyncrl.launch.slurm import job
from asyncrl.launch.slurm.nodes import node_count, wait_for_ray
from asyncrl.launch.slurm.script import job_name, seconds_of
from asyncrl.records.folder import RunFolder

WORK_S = 3600  # a short limit lets the job start long before the run itself would
POLL_S = 2
LONGEST_DETAIL = 600  # srun may mix longer lines of several nodes
UNKNOWN_NEEDS = HostNeeds(0, 0, 0, 0)


def submit_and_wait(given: Config) -> dict[str, Any]:
    """Submit the doctor's job from a login node, wait for it to end, and return its report."""
    config = for_a_job(given)
    case = begin_examination(config, in_job=True)
    check_layout(case)
    folder = RunFolder(case.folder)
    if config.slurm.image is None:  # faults that show on the login node need no job to be found
        findings = examine_packages(case.config, imports=False)
        if not all(finding.ok for finding in findings):
            return as_report(findings, str(folder.root))
    if not (made := make_own_folder(case)).ok:
        return as_report([made], str(folder.root))
    config.model.path = str(case.source.folder)
    if not 0 < seconds_of(config.slurm.time) < (limit := config.slurm.lead_s + WORK_S):
        config.slurm.time = str(limit // 60)
    with folder.lock():
        number = job.submit(folder, config, "doctor", host_memory_of(config))
        job.write_job(folder, submitted := job.SlurmJob(number, job_name(folder.root)))
    log = folder.root / f"slurm-{number}.log"
    print(f"Waiting for job {number}. Its log will be {log}", file=sys.stderr, flush=True)
    try:
        while job.active_job(folder, or_ending=True):
            time.sleep(POLL_S)
    except KeyboardInterrupt:
        job.cancel(submitted)
        raise
    written = os.listdir(folder.root)  # listed, because NFS would remember that a name was absent
    if RESULT in written:
        return json.loads((folder.root / RESULT).read_text())
    if log.name in written:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
        lost = Finding("nodes", False, f"The job ended with no result. {log} ends with:\n{ending}")
    elif host := job.first_node(submitted):
        detail = (
            f"On {host}: The run folder is not visible, so the job could not write its log in "
            f"{folder.root}. Put run.dir on a file system that every node mounts at the same path."
        )
        lost = Finding("run folder", False, detail)
    else:
        lost = Finding("nodes", False, f"Job {number} was cancelled before it got any nodes.")
    return as_report([lost], str(folder.root))


def examine_this_node(config: Config, meeting: Path) -> None:
    """Check this node, and print each finding as a line of JSON for the job's script to collect."""
    try:
        case = begin_examination(config, in_job=True)
        found = examine_machine(case.config, case.needs, meeting / "lock")
    except ConfigError as error:  # the model may lie beside a run folder that this node cannot see
        config.run.device = "cpu" if config.run.device == "cpu" else "cuda"
        found = examine_machine(config, UNKNOWN_NEEDS, meeting / "lock")
        found = [pair for pair in found if not pair[1].ok]
        found.append((os.uname().nodename, Finding("nodes", False, str(error))))
    for host, finding in found:
        short = Finding(finding.name, finding.ok, finding.detail[:LONGEST_DETAIL])
        print(msgspec.json.encode([host, short]).decode())


def drive(config: Config, meeting: Path) -> dict[str, Any]:
    """Run the doctor as the job's driver, from the nodes' findings on, and return its report."""
    case = begin_examination(config, in_job=True)

    def wait_for_nodes() -> str:
        wait_for_ray(config, meeting)
        return f"Ray joined all {node_count()} nodes."

    return doctor(
        case,
        read_findings(meeting / "findings", node_count()),
        lambda finding: print(as_line(finding), flush=True),
        lambda: attempt("nodes", wait_for_nodes),
    )


def read_findings(file: Path, nodes: int) -> list[Finding]:
    """Merge the findings that the nodes printed, and add a failure if some node printed none."""
    # A container's start-up, or a site's prologue, may print lines of its own.
    lines = [line for line in file.read_bytes().splitlines() if line.startswith(b'["')]
    found = [msgspec.json.decode(line, type=tuple[str, Finding]) for line in lines]
    findings, hosts = across_hosts(found), sorted({host for host, _ in found})
    if len(hosts) < nodes:
        detail = (
            f"Of {nodes} nodes, only these could run asyncrl: {', '.join(hosts) or 'none'}. "
            "Install it where every node sees it. The job's log has the others' errors."
        )
        findings.append(Finding("nodes", False, detail))
    return findings
