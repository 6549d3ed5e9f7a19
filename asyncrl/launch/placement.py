"""Which roles a run has, and the devices and environment of each on one machine."""

import os

from asyncrl.config import Config


def workers_of(config: Config) -> list[tuple[str, int]]:
    """Kind and index of every role but the queue."""
    learners = [("learner", rank) for rank in range(config.learner.ranks)]
    return learners + [("rollout", replica) for replica in range(config.rollout.replicas)]


def gpus_of(config: Config, kind: str, index: int, visible: list[str]) -> list[str]:
    """The learner's come first. Embedded replicas wrap around, and so share if they must."""
    ranks, size = config.learner.ranks, config.rollout.tensor_parallel
    if kind == "learner":
        return visible[:ranks]  # NCCL needs to see its peers; a rank picks its own
    if kind == "rollout":
        first = ranks + index * size
        return [visible[place % len(visible)] for place in range(first, first + size)]
    return []


def environment_of(config: Config, kind: str, index: int) -> dict[str, str]:
    computing = config.learner.ranks + config.rollout.replicas * config.rollout.tensor_parallel
    threads = max(1, len(os.sched_getaffinity(0)) // computing)
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages: far fewer page faults
    }
    fixed = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus_of(config, kind, index, _visible_gpus(config))),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
    }
    return defaults | dict(os.environ) | fixed


def _visible_gpus(config: Config) -> list[str]:
    if config.run.device == "cpu":
        return [""]
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(gpu) for gpu in range(count)]
