"""The probe is a role that proves one device, and then measures an all-reduce with the others."""

import os
import re
import socket
import time
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct

from asyncrl.learner.rendezvous import open_store
from asyncrl.learner.setup import collective_timeout, join_ranks
from asyncrl.role import Role

# Matrices grow to this size, or until a product takes this long.
FULL_SIZE, LONG_ENOUGH_S = 8192, 0.02
REDUCED_BYTES = {"cuda": 2**26, "cpu": 2**22}
REPEATS = 3


class Device(Struct, frozen=True):
    """This record holds what a probe found out about its own device."""

    host: str
    label: str
    kind: str
    memory: int | None
    is_right: bool
    flops: float
    size: int  # the size of the matrices with which the rate was measured


class Link(Struct, frozen=True):
    """This record holds what a probe found out about its connection to the other devices."""

    host: str
    is_right: bool
    bytes_per_s: float
    transport: str  # as NCCL names it
    has_adapters: bool  # the node has an InfiniBand or RoCE adapter whose port is up


def main(role: Role) -> None:
    device, log = role.config.run.device, role.staging / "nccl.log"
    # NCCL says which network it chose only at this level.
    os.environ |= {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,NET",
        "NCCL_DEBUG_FILE": str(log),
    }
    role.heartbeat.doing = "multiplying matrices"
    role.heartbeat.report("device", msgspec.to_builtins(_examine_device(role)))
    role.heartbeat.doing = "reducing with the other devices"
    join_ranks(role.config, role.spec.index, open_store(role, collective_timeout(role.config)))
    try:
        is_right, rate = _all_reduce(device)
    finally:
        print(said := log.read_text(errors="replace") if log.exists() else "")
    transport = transport_in(said) if device == "cuda" else "gloo"
    ports = Path("/sys/class/infiniband").glob("*/ports/*/state")
    has_adapters = any("ACTIVE" in port.read_text() for port in ports)
    link = Link(socket.gethostname(), is_right, rate, transport, has_adapters)
    role.heartbeat.report("link", msgspec.to_builtins(link))
    while True:  # until the driver ends the process
        time.sleep(60)


def transport_in(nccl_log: str) -> str:
    """Return the name of the network that NCCL's log says it uses."""
    found = re.search(r"NCCL INFO Using network (.+)", nccl_log)
    return found[1].strip() if found else "a network that NCCL did not name"


def _examine_device(role: Role) -> Device:
    device, dtype = role.config.run.device, getattr(torch, role.config.learner.dtype)
    label, kind, memory = f"rank {role.spec.index}", "CPU", None
    if device == "cuda":
        torch.cuda.set_device(number := int(os.environ["LOCAL_RANK"]))
        properties = torch.cuda.get_device_properties(number)
        label = f"GPU {os.environ['CUDA_VISIBLE_DEVICES'].split(',')[number]}"
        kind, memory = properties.name, properties.total_memory
    signs = torch.randint(-1, 2, (128, 128)).float()  # these have exact products in 16 bits
    there = signs.to(device, dtype)
    is_right = torch.equal((there @ there).float().cpu(), signs @ signs)
    size = 128
    while (seconds := _time_product(size, device, dtype)) < LONG_ENOUGH_S and size < FULL_SIZE:
        size *= 2
    return Device(socket.gethostname(), label, kind, memory, is_right, 2 * size**3 / seconds, size)


def _time_product(size: int, device: str, dtype: torch.dtype) -> float:
    matrix, times = torch.randn(size, size, dtype=dtype, device=device), []
    for _ in range(REPEATS):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times)


def _all_reduce(device: str) -> tuple[bool, float]:
    """Return whether an all-reduce's sums are right, and its bus bandwidth as NCCL defines it."""
    ranks, times, is_right = dist.get_world_size(), [], True
    for _ in range(REPEATS):
        values = torch.ones(REDUCED_BYTES[device] // 4, device=device)
        values[0].item()
        began = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - began)
        is_right &= bool((values == ranks).all())
    return is_right, 2 * (ranks - 1) / ranks * REDUCED_BYTES[device] / min(times)
