"""These checks examine one node's packages, memory and file systems.

Each `check_` function returns what it found, or raises what is wrong.
"""

import fcntl
import importlib.metadata
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from asyncrl.commands.doctor.findings import Finding, attempt, size_of
from asyncrl.config import Config
from asyncrl.errors import RunError
from asyncrl.launch.driver import SHARED_MEMORY
from asyncrl.launch.placement import fewest_nodes
from asyncrl.launch.preflight.hosts import HostNeeds
from asyncrl.launch.preflight.versions import check_versions, import_error
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.rollout.engines.sglang.options import check_sglang, interpreter

PACKAGES = ("torch", "megatron-core", "transformers")
MODULES = ("torch", "megatron.core", "transformers", "asyncrl.run")
CGROUPS = Path("/sys/fs/cgroup")
BLOCK_BYTES, MOST_WRITTEN_BYTES, WRITE_S = 2**24, 2**30, 2.0


def examine_machine(config: Config, needs: HostNeeds, lock: Path) -> list[tuple[str, Finding]]:
    """Run every check of this node, and return each finding with the host's name.

    `lock` is a file in the run's folder, which the driver's node holds locked meanwhile.
    """
    findings = [
        attempt("/dev/shm", lambda: check_shared_memory(needs)),
        attempt("temporary folder", check_temporary_folder),
        attempt("host memory", lambda: check_host_memory(needs)),
        folder := attempt("run folder", lambda: check_folder(lock)),
    ]
    if folder.ok:
        findings.append(attempt("file locks", lambda: check_locks(lock)))
    if folder.ok and needs.checkpoint:  # the size is 0 if this node cannot read the model
        findings.append(attempt("disk", lambda: check_disk(config, needs, lock.parent)))
    return [(socket.gethostname(), finding) for finding in examine_packages(config) + findings]


def examine_packages(config: Config, imports: bool = True) -> list[Finding]:
    findings = [attempt("packages", lambda: check_packages(config, imports))]
    if config.rollout.engine == "sglang":
        findings.append(attempt("sglang", lambda: check_engine(config)))
    return findings


def check_packages(config: Config, imports: bool) -> str:
    warnings = check_versions(config, imports)
    # Megatron 0.19 imports Triton, which on a CPU the learner stands in for.
    modules = [x for x in MODULES if config.run.device == "cuda" or x != "megatron.core"]
    if imports and (reason := import_error(*modules)):
        raise RunError(f"The packages do not import ({reason}). Install asyncrl again.")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    return " ".join([f"It has {versions}.", *warnings])


def check_engine(config: Config) -> str:
    found = f"{interpreter(config)} has an SGLang for {config.run.device}."
    return " ".join([found, *check_sglang(config)])


def check_shared_memory(needs: HostNeeds) -> str:
    usage = shutil.disk_usage(SHARED_MEMORY)
    free, needed = size_of(usage.free), size_of(needs.shared_memory)
    found = f"/dev/shm has {free} free, and the run needs {needed}."
    if usage.total and usage.free < needs.shared_memory:  # a total of 0 means no limit
        raise RunError(
            f"{found} Make it larger (in Docker, with --shm-size), or remove the asyncrl-* "
            "folders that killed jobs left there."
        )
    return found


def check_temporary_folder() -> str:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "program"
        program.write_text("#!/bin/sh\n")
        program.chmod(0o700)
        try:
            subprocess.run([program], timeout=60)
        except PermissionError:
            raise RunError(
                f"The temporary folder {tempfile.gettempdir()} is mounted noexec, so kernels that "
                "are compiled there cannot be loaded. Set TMPDIR to another folder."
            ) from None
    return f"Programs in {tempfile.gettempdir()} can run."


def check_host_memory(needs: HostNeeds) -> str:
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(megabytes * 2**20)
    found = (
        f"A node may use {size_of(min(limits))}, and the run needs between "
        f"{size_of(needs.least_memory)} and {size_of(needs.memory)}."
    )
    if min(limits) < needs.least_memory:
        raise RunError(
            f"{found} Ask for more memory, put fewer ranks on a node, or set "
            "learner.megatron_args.use_distributed_optimizer."
        )
    return found


def check_folder(lock: Path) -> str:
    """Check that this node sees the run's folder, where `lock` lies, and can write to it."""
    if not lock.exists():
        raise RunError(
            f"The run folder is not visible: there is no {lock.parent} here. Put run.dir on a "
            "file system that every node mounts at the same path."
        )
    tempfile.TemporaryFile(dir=lock.parent).close()
    return "The run folder is visible and writable."


def check_locks(lock: Path) -> str:
    """Check that the lock which the driver's node holds keeps this node out."""
    with lock.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            problem = "A lock that the driver's node holds does not reach this one"
        except BlockingIOError:
            return "A lock in the run folder holds."
        except OSError as error:
            problem = f"The run folder has no locks ({error.strerror})"
    raise RunError(
        f"{problem}. Mount it with locks across nodes (on Lustre, flock and not localflock), or "
        "choose another run.dir."
    )


def check_disk(config: Config, needs: HostNeeds, folder: Path) -> str:
    """Check that the disk is fast enough for a checkpoint, and has room for all that are kept.

    The learner's nodes each write their part of a checkpoint at the same time.
    """
    run = RunFolder(Path(str(config.run.dir)).parent.parent)  # the doctor works two folders down
    if run.checkpoints.is_dir():  # the checkpoints may be on another disk
        folder = run.checkpoints
    block, written = os.urandom(BLOCK_BYTES), 0  # random, since a file system may compress
    with tempfile.TemporaryFile(dir=folder) as file:
        began = time.monotonic()
        while written < min(needs.checkpoint, MOST_WRITTEN_BYTES):
            written += file.write(block)
            os.fsync(file.fileno())
            if time.monotonic() - began > WRITE_S:
                break
        rate = written / (time.monotonic() - began)
    writers = sum(any(x.team == "learner" for x in node) for node in fewest_nodes(config))
    seconds = needs.checkpoint / rate / (1 if config.run.launcher == "local" else writers)
    found = (
        f"A node writes {rate / 1e6:,.0f} MB/s, so a checkpoint of {size_of(needs.checkpoint)} "
        f"takes about {seconds:,.0f} s."
    )
    if "SLURM_JOB_ID" in os.environ and config.slurm.lead_s < seconds:
        raise RunError(f"{found} Raise slurm.lead_s above that, or use a faster disk.")
    copies = config.checkpoint.keep_last + 1  # an old checkpoint stays until the new one is whole
    copies += config.checkpoint.keep_best and bool(config.data.eval_sets(config.eval))
    missing = copies - len(checkpoints.saved_steps(run))
    if (free := shutil.disk_usage(folder).free) < missing * needs.checkpoint:
        raise RunError(
            f"The disk has {size_of(free)} free, and the run holds {copies} checkpoints of "
            f"{size_of(needs.checkpoint)} at once. Make room, or lower checkpoint.keep_last."
        )
    return found


def _cgroup_limits() -> list[int]:
    """List the memory limits of this process's control group and its parents, in cgroups 1 or 2."""
    files = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for group in (Path(path), *Path(path).parents):
            files.append(CGROUPS / controller / group.relative_to("/") / name)
    values = [file.read_text().strip() for file in files if file.exists()]
    return [int(value) for value in values if value.isdecimal()]
