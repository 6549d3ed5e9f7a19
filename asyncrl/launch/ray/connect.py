"""The driver connects to the Ray cluster that the settings name, or to a node of our own."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.launch.local import visible_gpus
from asyncrl.launch.placement import USUAL_GPUS_PER_NODE, devices_of
from asyncrl.launch.ray.node import NodeSpec, RayNode
from asyncrl.launch.ray.quiet import import_ray, write_token
from asyncrl.records.folder import RunFolder
from asyncrl.wire.sockets import LOOPBACK

# Set by a Slurm job to the Ray that it has brought up: the address, and the token's file.
JOB_ADDRESS, JOB_TOKEN = "ASYNCRL_RAY_ADDRESS", "ASYNCRL_RAY_TOKEN"


@contextmanager
def connected(config: Config, folder: RunFolder) -> Iterator[None]:
    """Keep this process connected to Ray, after starting a node if there is no cluster to join."""
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        address, token = config.cluster.address, None
        if JOB_ADDRESS in os.environ:
            address, token = os.environ[JOB_ADDRESS], Path(os.environ[JOB_TOKEN])
        elif address is None:
            token = folder.live / "ray-token"
            write_token(token)
            spec = node_spec(config, LOOPBACK, token)
            node = stack.enter_context(closing(RayNode(spec, folder.logs / "ray.log")))
            address = node.wait_for_address()

        ray = import_ray(token)
        if ray.is_initialized():
            raise ConfigError("This program is connected to Ray already. Call ray.shutdown().")
        stack.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise ConfigError(f"cluster.address: cannot join Ray at {address}: {error}") from None
        finally:
            if threading.current_thread() is threading.main_thread():
                # Ray's handler would exit without a checkpoint.
                signal.signal(signal.SIGTERM, on_sigterm)
        yield


def on_every_node(config: Config, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call a function on each node that has the run's kind of device, and list the results.

    This works only inside `connected`.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    resource, calls = "GPU" if config.run.device == "cuda" else "CPU", []
    task: Any = ray.remote(function)
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get(resource):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            calls.append(task.options(num_cpus=0, scheduling_strategy=there).remote(*arguments))
    try:
        return ray.get(calls, timeout=config.faults.start_s)
    except ray.exceptions.RayError as error:
        reason = getattr(error, "cause", error)
        raise ConfigError(f"A node of the Ray cluster cannot run asyncrl: {reason}") from None


def node_spec(config: Config, ip: str, token: Path, head: str | None = None) -> NodeSpec:
    """Describe the Ray node to start on this machine.

    Ray's CPUs only count the ranks of a CPU run. They do not limit what a process uses.
    """
    slots = config.cluster.gpus_per_node or max(USUAL_GPUS_PER_NODE, devices_of(config))
    gpus = 0 if config.run.device == "cpu" else len(visible_gpus())
    return NodeSpec(ip, slots, gpus, str(token), head)


def _restore_environment(before: dict[str, str]) -> None:
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update({name: before[name] for name in before if name.startswith("RAY_")})
