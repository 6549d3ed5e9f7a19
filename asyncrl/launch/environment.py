"""This module chooses the environment variables of a role's process."""

import os
from dataclasses import dataclass

from asyncrl.config import Config

# Huge pages save most page faults. torch's own switch aligns every tensor, fragmenting the heap.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass(frozen=True)
class RoleResources:
    """This record says what a role may use of its machine."""

    gpus: list[str]  # for a learner rank, also its neighbours': NCCL needs to see its peers
    local_rank: int  # the index in `gpus` of a learner rank's own GPU
    interface: str
    ranks_on_node: int  # ranks that compute on this machine


def environment_of(config: Config, kind: str, resources: RoleResources) -> dict[str, str]:
    """Return the whole environment of a role.

    The inherited variables override our defaults, and `cluster.*_env` overrides both.
    """
    kind = "rollout" if kind == "teacher" else kind  # A teacher runs on the replicas' engine.
    threads = max(1, len(os.sched_getaffinity(0)) // resources.ranks_on_node)
    environment = {"OMP_NUM_THREADS": str(threads)}
    if config.run.device == "cpu":
        environment |= HUGE_PAGES
    else:
        environment |= _gpu_defaults(config, kind)
    environment |= os.environ
    is_a_guess = resources.interface not in ("lo", config.cluster.interface)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        # What the site has set beats our guess, unless it cannot work across nodes.
        if not is_a_guess or environment.get(name, "lo") == "lo":
            environment[name] = resources.interface
    environment |= {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
    }
    chosen = getattr(config.cluster, f"{kind}_env", {})
    environment |= {name: str(value) for name, value in chosen.items()}
    devices = {
        "CUDA_VISIBLE_DEVICES": ",".join(resources.gpus),
        "LOCAL_RANK": str(resources.local_rank),
    }
    return environment | devices


def _gpu_defaults(config: Config, kind: str) -> dict[str, str]:
    defaults = {}
    runs_model = kind == "learner" or (kind == "rollout" and config.rollout.engine == "embedded")
    if runs_model and "PYTORCH_ALLOC_CONF" not in os.environ:  # the variable's other name
        # Every pack has another size, which fragments an allocator with fixed segments.
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if config.weights.transport == "collective":
        # SGLang sets this for itself, and all members of an NCCL group must allocate alike.
        defaults["NCCL_CUMEM_ENABLE"] = "0"
    elif kind == "learner":
        # Megatron overlaps a collective with a product only if kernels start in the order given.
        # Under the collective transport, training would then queue behind each broadcast.
        defaults["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    return defaults
