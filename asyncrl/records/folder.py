"""A run's folder: where things are, its format version, and the lock that keeps it to one run."""

import contextlib
import fcntl
import json
import os
import socket
import time
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from asyncrl.errors import ConfigError
from asyncrl.records import links
from asyncrl.records.files import MODEL_CONFIG, numbered, write_atomically

FORMAT = 1
FRESH_STATUS_S = 60
LOCK_WAIT_S = 3.0  # `status` holds the lock for an instant, and a killed run's clean-up for longer

# Only what has exactly one of these names is ours to read, move or delete.
CHECKPOINT = "step-{:06d}"
STEP_SAMPLES = "step-{:06d}.parquet"
EVAL_SAMPLES = "version-{:06d}.parquet"
REJECTED_GROUP = "group-{:08d}.parquet"
CRASHED_STEP = "crash-in-step-{:06d}.parquet"
REJECTED = (STEP_SAMPLES, REJECTED_GROUP, CRASHED_STEP)


class RunFolder:
    """Each attribute is the path of one thing in the folder. docs/run-folder.md describes them."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.marker = self.root / "run.json"
        self.config = self.root / "config.yaml"
        self.metrics = self.root / "metrics.jsonl"
        self.ledger = self.root / "ledger.jsonl"
        self.evals = self.root / "evals.jsonl"
        self.restarts = self.root / "restarts.jsonl"
        self.timeline = self.root / "timeline.jsonl"
        self.changes = self.root / "changes.jsonl"
        self.report = self.root / "report.html"
        self.tensorboard = self.root / "tensorboard"
        self.wandb = self.root / "wandb"
        self.samples = self.root / "samples"
        self.eval_samples = self.root / "eval_samples"
        self.rejected = self.root / "rejected"
        self.checkpoints = self.root / "checkpoints"
        # Drafts share the checkpoints' disk, so that a rename can move them.
        self.checkpoint_drafts = self.checkpoints / ".drafts"
        self.rolled_back = self.root / "rolled_back"
        self.logs = self.root / "logs"
        self.model = self.root / "model"
        self.model_files = self.root / "model_files"
        self.images = self.root / "images"
        self.first_adapter = self.root / "first_adapter"
        self.datasets = self.root / "datasets"
        self.status = self.root / "status.json"
        self.job = self.root / "slurm.json"
        self.job_script = self.root / "job.sbatch"
        # This folder holds what matters only while the run is live. Only its owner can enter.
        self.live = self.root / ".live"
        self.key = self.live / "key"
        self.stop_request = self.live / "stop"
        self.requests = self.live / "requests"
        self.prompts = self.live / "prompts"
        self.parity = self.live / "parity"
        self.sources = self.live / "sources"
        self.drafts = self.live / "drafts"

    def samples_of(self, step: int) -> Path:
        return self.samples / STEP_SAMPLES.format(step)

    def sample_files(self) -> list[Path]:
        """List the steps' samples in order, without the files that others have put there."""
        return list(numbered(self.samples, STEP_SAMPLES).values())

    def crashed_step(self, step: int) -> Path:
        return self.rejected / CRASHED_STEP.format(step)

    def has_model(self) -> bool:
        return (self.model / MODEL_CONFIG).exists()

    def linkable(self) -> list[Path]:
        """List the folders that may be links to other disks, or mounts."""
        records = [self.samples, self.eval_samples, self.rejected, self.logs]
        return [self.checkpoints, *records, self.model, self.model_files]

    def address_of(self, role: str) -> Path:
        """A teacher's server writes its host and port into this file once it is ready."""
        return self.live / f"{role}.address"

    def check_usable(self) -> None:
        """Raise unless this is a run that we can read, or a place where we overwrite nothing."""
        for path in [self.root, *self.linkable()]:
            links.require_target(path)
        for path in self.linkable():
            links.require_unshared(path, self.last_root())
        if self.marker.exists():
            self.require_run()
            return
        if self.root.exists() and not self.root.is_dir():
            raise ConfigError(f"run.dir: {self.root} is not a folder.")
        for path in vars(self).values():
            # An image's file is named by its content, so it replaces nothing else in images/.
            # A Slurm job's record and data are there before its run starts.
            may_exist = path in (self.root, self.job, self.datasets, self.images)
            if not may_exist and self._is_taken(path):
                raise ConfigError(
                    f"run.dir: {self.root} is not a run's folder, and a run would overwrite "
                    f"its {path.name}. Choose another."
                )

    def _is_taken(self, path: Path) -> bool:
        if path not in self.linkable() or not path.is_dir():
            return path.exists()
        if path == self.checkpoints and path.is_symlink():
            return bool(numbered(path, CHECKPOINT))
        return any(entry.name not in ("lost+found", links.OWNER) for entry in path.iterdir())

    def mark(self, identity: dict[str, Any]) -> None:
        """Make this a run's folder. `identity` is what cannot change on resume."""
        write_atomically(self.marker, self.marker_content(identity, self.origin()))
        for path in self.linkable():
            links.claim(path)

    def marker_content(self, identity: dict[str, Any], origin: dict[str, Any] | None) -> bytes:
        places = {"root": str(self.root.resolve()), "dir": str(self.root)}  # dir is as configured
        marker = {"format": FORMAT, **places, "identity": identity}
        return json.dumps(marker | ({"origin": origin} if origin else {}), indent=2).encode()

    def origin(self) -> dict[str, Any] | None:
        """Return the run and the step that this run was forked from, if it is a fork."""
        return json.loads(self.marker.read_text()).get("origin") if self.marker.exists() else None

    def first_version(self) -> int:
        """Return the version of the weights that the run began with. It is 0 except in a fork."""
        return (self.origin() or {}).get("step", 0)

    def last_root(self) -> Path | None:
        """Return where this folder was when its run last started, if it says so."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
            marker = json.loads(self.marker.read_text())
            if "root" in marker:
                return Path(marker["root"])
            root = Path(yaml.safe_load(self.config.read_bytes())["run"]["dir"])
            return root if root.is_absolute() else None
        return None

    def is_copy_of(self, original: Path | None) -> bool:
        """Return whether that is another folder, and still there, as it is not after a move."""
        if original is None or not os.path.isdir(original):
            return False
        return not links.is_same(original, self.root)

    def require_run(self) -> None:
        try:
            found = json.loads(self.marker.read_text())["format"]
        except (OSError, ValueError, KeyError):
            raise ConfigError(f"{self.root} is not a run's folder: no valid run.json.") from None
        if found != FORMAT:
            raise ConfigError(
                f"{self.root} has format {found}, and this release reads format {FORMAT}. "
                "Upgrade asyncrl."
            )

    def lock(self) -> BinaryIO:
        """The folder is ours until the returned file is closed, in every process that has it."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            file = (self.root / ".lock").open("ab")
        except OSError as error:
            raise ConfigError(f"run.dir: cannot write to {self.root}: {error.strerror}.") from None
        deadline = time.monotonic() + LOCK_WAIT_S
        while not _try_lock(file, fcntl.LOCK_EX) or self._is_live_elsewhere():
            if time.monotonic() > deadline:
                file.close()
                raise ConfigError(f"run.dir: another run is using {self.root}.")
            time.sleep(0.05)
        return file

    def is_live(self) -> bool:
        try:
            with (self.root / ".lock").open("rb") as file:
                return not _try_lock(file, fcntl.LOCK_SH) or self._is_live_elsewhere()
        except FileNotFoundError:
            return False

    def read_status(self) -> dict[str, Any] | None:
        for _ in range(5):  # on NFS, reading fails if the file is replaced meanwhile
            with contextlib.suppress(OSError, ValueError):
                return json.loads(self.status.read_text())
        return None

    def _is_live_elsewhere(self) -> bool:
        """Some cluster file systems keep locks to one node, so a fresh status counts as one."""
        status = self.read_status()
        if status is None:
            return False
        age_s = time.time() - status["time"]
        is_running = status["state"] in ("running", "stopping") and age_s < FRESH_STATUS_S
        is_elsewhere = is_running and status["host"] != socket.gethostname()
        return is_elsewhere and not self.is_copy_of(self.last_root())


class BenchFolder:
    """The folder of `asyncrl bench`, which holds two runs and their result."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.result = root / "bench.json"
        self.request = root / "bench-request.json"  # for a Slurm job
        self.synchronous = RunFolder(root / "synchronous")
        self.configured = RunFolder(root / "configured")
        self.runs = [self.synchronous, self.configured]

    def is_taken(self) -> bool:
        paths = [RunFolder(self.root).marker, self.result, self.request]
        return any(path.exists() for path in paths + [run.root for run in self.runs])


class SweepFolder:
    """The folder of `asyncrl sweep`, which holds a run for each combination and seed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.record = root / "sweep.json"
        self.report = root / "report.html"

    def settings_by_run(self) -> dict[str, list[str]]:
        """Return the overrides that each run was given, by the name of its folder."""
        if not self.record.exists():
            return {}
        try:
            return dict(json.loads(self.record.read_bytes())["runs"])
        except (OSError, ValueError, LookupError, TypeError):
            raise ConfigError(f"{self.record} is not the record of a sweep.") from None

    def runs(self) -> list[RunFolder]:
        return [RunFolder(self.root / name) for name in self.settings_by_run()]


def runs_at(path: Path) -> list[RunFolder]:
    """List the run in this folder, or the runs of a benchmark's folder or result file."""
    bench = BenchFolder(path if path.is_dir() else path.parent)
    if path.is_dir() and RunFolder(path).marker.exists():
        runs = [RunFolder(path)]
    elif path in (bench.root, bench.result) and bench.configured.marker.exists():
        runs = bench.runs
    else:
        runs = [RunFolder(path)] if path.is_dir() else []
    for run in runs:
        run.require_run()
    return runs


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise ConfigError(f"run.dir must be on a file system with locks: {error}") from None
    return True
