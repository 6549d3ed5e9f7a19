"""These settings say how a run spreads across nodes, under Ray and under Slurm."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from asyncrl.config.section import Section, setting

Environment = dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str | int | float]


class ClusterSettings(Section):
    address: str | None = setting(
        None,
        "host:port",
        "With `run.launcher=ray`, the run joins the Ray cluster at this address, and `auto` finds "
        "a cluster that is running. If unset, asyncrl starts Ray itself, on this machine or on a "
        "Slurm job's nodes.",
    )
    gpus_per_node: int | None = setting(
        None,
        "GPUs",
        "Each node has this many GPUs, or holds this many ranks in a CPU run. If unset, a run on "
        "Ray takes the number from Ray's nodes, and a Slurm job assumes 8.",
        ge=1,
    )
    gpu_memory_gb: float | None = setting(
        None,
        "GiB",
        "Each GPU has this much memory, and a run whose weights and optimizer state would not fit "
        "is refused. A value of 0 turns the check off. If unset, the check uses this machine's "
        "GPUs if the run does, and otherwise warns above 80 GiB and refuses above 288 GiB.",
        ge=0,
    )
    interface: str | None = setting(
        None,
        "name",
        "Nodes talk to each other over this network interface, such as `ib0`. If unset, each node "
        "uses the interface that has its host name's address.",
    )
    queue_env: Environment = setting(
        {}, "mapping", "These environment variables are set for the queue's process."
    )
    rollout_env: Environment = setting(
        {},
        "mapping",
        "These environment variables are set for each replica's rollouter and engine, and for "
        "each teacher's server.",
    )
    learner_env: Environment = setting(
        {}, "mapping", "These environment variables are set for each of the learner's ranks."
    )


class SlurmSettings(Section):
    partition: str | None = setting(
        None,
        "name",
        "The job is submitted to this partition. If unset, Slurm uses the cluster's default.",
    )
    account: str | None = setting(
        None,
        "name",
        "The job is charged to this account. If unset, Slurm uses your default account.",
    )
    time: str = setting(
        "4:00:00",
        "Slurm time",
        "Each allocation has this time limit. A run that needs longer saves a checkpoint and "
        "requeues itself.",
        pattern=r"^(\d+-)?\d+(:\d+){0,2}$",
    )
    lead_s: int = setting(
        300,
        "seconds",
        "The run saves a checkpoint and requeues itself this long before `slurm.time` runs out, "
        "so the value must cover the writing of one checkpoint.",
        ge=1,
        le=65535,
    )
    max_requeues: int = setting(
        3,
        "requeues",
        "The job fails after more than this many unplanned requeues, which are those after a dead "
        "node or after an allocation that made no step. A requeue at the time limit with steps "
        "made does not count.",
        ge=0,
    )
    spare_nodes: int = setting(
        0,
        "nodes",
        "The job asks for this many nodes beyond what the learner and the replicas need, as room "
        "for replicas that `asyncrl set` adds later.",
        ge=0,
    )
    cpus_per_gpu: int = setting(
        4,
        "cores",
        "The job asks for this many CPU cores for each GPU, or for each rank in a CPU run.",
        ge=1,
    )
    sbatch: list[str] = setting(
        [],
        "options",
        "Each entry becomes one more `#SBATCH` line in the job's script, such as `--exclusive`.",
    )
    setup: list[str] = setting(
        [],
        "shell lines",
        "The job's script runs these shell lines before it starts anything, such as `module load "
        "cuda`.",
    )
    container: Literal["none", "pyxis", "apptainer"] = setting(
        "none",
        "choice",
        "The job runs under this container runtime. Any choice but `none` needs `slurm.image`.",
    )
    image: str | None = setting(
        None,
        "name or path",
        "The job runs in this container image, which must have `asyncrl` on its path. Leave the "
        "image unset if `slurm.container` is `none`.",
    )
    mounts: list[str] = setting(
        [],
        "paths",
        "The container gets these mounts, each as `source` or `source:target`. The folders of the "
        "run, the model, the data and your own code are mounted without being listed.",
    )

    @model_validator(mode="after")
    def _has_an_image_for_its_container(self) -> Self:
        if (self.container == "none") != (self.image is None):
            raise ValueError("set both container and image, or neither")
        return self
