"""These settings say how a run spreads across nodes, under Ray and under Slurm."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from asyncrl.config.section import Section, setting

Environment = dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str | int | float]


class ClusterSettings(Section):
    address: str | None = setting(
        None, "host:port", "A Ray cluster to join, or `auto`. Unset: Ray starts on this machine."
    )
    gpus_per_node: int | None = setting(
        None,
        "GPUs",
        "Each node's GPUs, or its ranks in a CPU run. Unset: what Ray's nodes have; 8 for Slurm.",
        ge=1,
    )
    gpu_memory_gb: float | None = setting(
        None,
        "GiB",
        "Each GPU's memory. A run whose weights and optimizer exceed it is refused. Unset: that "
        "of this machine's GPUs, if the run uses them. 0: refuse nothing.",
        ge=0,
    )
    interface: str | None = setting(
        None, "name", "The network between nodes, such as `ib0`. Unset: that of the host name."
    )
    queue_env: Environment = setting({}, "mapping", "Environment variables for the queue.")
    rollout_env: Environment = setting(
        {}, "mapping", "Environment variables for rollouters and engines."
    )
    learner_env: Environment = setting(
        {}, "mapping", "Environment variables for the learner's ranks."
    )


class SlurmSettings(Section):
    partition: str | None = setting(
        None, "name", "The job's partition. Unset: the cluster's default."
    )
    account: str | None = setting(
        None, "name", "The account that the job is charged to. Unset: your default."
    )
    time: str = setting(
        "4:00:00",
        "Slurm time",
        "The time limit of one allocation.",
        pattern=r"^(\d+-)?\d+(:\d+){0,2}$",
    )
    lead_s: int = setting(
        300,
        "seconds",
        "How long before `slurm.time` ends the run saves and requeues.",
        ge=1,
        le=65535,
    )
    max_requeues: int = setting(
        3,
        "requeues",
        "How often the job may requeue after a dead node or with no step made, before it fails.",
        ge=0,
    )
    spare_nodes: int = setting(
        0, "nodes", "Nodes beyond the layout's, for replicas that are added later.", ge=0
    )
    cpus_per_gpu: int = setting(
        4, "cores", "The cores that the job asks for with each GPU, or CPU rank.", ge=1
    )
    sbatch: list[str] = setting([], "options", "More `#SBATCH` lines, such as `--exclusive`.")
    setup: list[str] = setting(
        [], "shell lines", "Lines that the job's script runs as they are, before anything starts."
    )
    container: Literal["none", "pyxis", "apptainer"] = setting(
        "none", "choice", "The container runtime that the job uses."
    )
    image: str | None = setting(None, "name or path", "The container's image.")
    mounts: list[str] = setting(
        [],
        "paths",
        "The container's `source[:target]` mounts, beyond those of run, model, data and reward.",
    )

    @model_validator(mode="after")
    def _has_an_image_for_its_container(self) -> Self:
        if (self.container == "none") != (self.image is None):
            raise ValueError("set both container and image, or neither")
        return self
