"""The checks of all devices and of the network between them, through the run's own launcher."""

import statistics
from collections import defaultdict
from contextlib import closing
from typing import Any

from asyncrl.commands.doctor import probe
from asyncrl.commands.doctor.findings import Finding, attempt, size_of
from asyncrl.config import Config
from asyncrl.config.algo import AlgoSettings
from asyncrl.config.critic import CriticSettings
from asyncrl.config.schema import LearnerSettings
from asyncrl.errors import ConfigError, RunError
from asyncrl.launch.driver import listen, new_staging_dir
from asyncrl.launch.fleet import Fleet, RoleId
from asyncrl.launch.janitor import Janitor
from asyncrl.launch.local import visible_gpus
from asyncrl.launch.placement import devices_of
from asyncrl.launch.preflight.hosts import USUAL_PROMPT
from asyncrl.launch.preflight.memory import check_gpu_memory, estimate_memory
from asyncrl.launch.slurm.script import allocation_of
from asyncrl.models.architecture import Architecture
from asyncrl.records.folder import RunFolder
from asyncrl.role import ModelFacts, RoleSpec
from asyncrl.run import make_live, open_launcher
from asyncrl.wire.sockets import Listener

ANSWER_S = 600
SLOWEST_LINK = 1e9  # bytes a second, at which reducing a 7B model's gradient takes a minute
SLOWEST_SHARE = 0.5  # a GPU must reach this fraction of the median GPU's rate


def examine_devices(
    config: Config, model: Architecture, folder: RunFolder, in_job: bool
) -> list[Finding]:
    probing = _with_a_rank_on_each_device(config, in_job)
    reports: dict[str, list[Any]] = defaultdict(list)
    try:
        _run_probes(probing, model, folder, reports)
        failure = None
    except (ConfigError, RunError) as error:
        failure = str(error)
    devices = [probe.Device(**row) for row in reports["device"]]
    if len(devices) < probing.learner.ranks:
        return [Finding("devices", False, str(failure))]
    findings = [attempt("devices", lambda: judge_devices(devices))]
    if config.run.device == "cuda":
        findings.append(attempt("GPU memory", lambda: _judge_memory(config, model, devices)))
    if failure:
        remedy = "Set cluster.interface to the network that joins the nodes."
        return [*findings, Finding("all-reduce", False, f"{failure}\n{remedy}")]
    links = [probe.Link(**row) for row in reports["link"]]
    findings.append(attempt("all-reduce", lambda: judge_sums(links)))
    return [*findings, attempt("network", lambda: judge_links(links, config.run.device))]


def judge_devices(devices: list[probe.Device]) -> str:
    median = statistics.median(device.flops for device in devices)
    # Only a GPU gets to the full size. A CPU's ranks share cores, so their rates say little.
    is_comparable = any(device.size == probe.FULL_SIZE for device in devices)
    for device in devices:
        remedy = "Have it looked at, and leave its node out meanwhile."
        if not device.is_right:
            raise RunError(f"{device.label} of {device.host} multiplies wrongly. {remedy}")
        if is_comparable and device.flops < SLOWEST_SHARE * median:
            raise RunError(
                f"{device.label} of {device.host} has {device.flops / median:.0%} of the others' "
                f"speed, and every step would wait for it. {remedy}"
            )
    kinds = " and ".join(sorted({device.kind for device in devices}))
    return f"All {len(devices)} ({kinds}) multiply correctly, at {median / 1e12:,.3g} TFLOP/s each."


def judge_sums(links: list[probe.Link]) -> str:
    if not all(link.is_right for link in links):
        raise RunError("An all-reduce gave wrong sums. Have the network looked at.")
    return "An all-reduce over all devices gives the right sums."


def judge_links(links: list[probe.Link], device: str) -> str:
    hosts, rate = {link.host for link in links}, min(link.bytes_per_s for link in links)
    if len(hosts) == 1:
        found = f"An all-reduce within the node moves {rate / 1e9:,.2f} GB/s."
        return found if len(links) > 1 else "A single device needs no network."
    transports = " and ".join(sorted({link.transport for link in links}))
    found = (
        f"An all-reduce across {len(hosts)} nodes moves {rate / 1e9:,.2f} GB/s over {transports}."
    )
    if any(link.transport == "Socket" and link.has_adapters for link in links):
        raise RunError(
            f"{found} NCCL uses TCP, although the nodes have InfiniBand adapters. Install "
            "libibverbs1 and ibverbs-providers, give a container /dev/infiniband, and unset "
            "NCCL_IB_DISABLE."
        )
    if device == "cuda" and rate < SLOWEST_LINK:
        raise RunError(f"{found} Set cluster.interface to a faster network.")
    return found


def _judge_memory(config: Config, model: Architecture, devices: list[probe.Device]) -> str:
    least = min(device.memory or 0 for device in devices)
    memory = estimate_memory(config, model, config.data.max_prompt_tokens or USUAL_PROMPT)
    measured = config.model_copy(deep=True)
    if measured.cluster.gpu_memory_gb:  # what the GPUs say beats what the settings say
        measured.cluster.gpu_memory_gb = None
    needed = size_of(memory.learner_state + memory.learner_activations)
    found = f"A GPU has {size_of(least)}, and a learner rank needs about {needed}."
    return " ".join([found, *check_gpu_memory(measured, memory, least)])


def _with_a_rank_on_each_device(given: Config, in_job: bool) -> Config:
    config, count = given.model_copy(deep=True), devices_of(given)
    if in_job:
        nodes, config.cluster.gpus_per_node = allocation_of(given)
        count = nodes * config.cluster.gpus_per_node
    elif (given.run.launcher, given.run.device, given.rollout.engine) == (
        "local",
        "cuda",
        "embedded",
    ):
        count = min(count, max(given.learner.ranks, len(visible_gpus())))  # replicas may share
    config.learner = LearnerSettings(data_parallel=count, dtype=given.learner.dtype)
    # The probes take the teachers' devices too, so the launcher must reserve none for a teacher.
    config.algo, config.critic = AlgoSettings(), CriticSettings()
    for source in config.data.entries():
        source.teacher = None
    config.faults.start_s = min(given.faults.start_s, ANSWER_S)
    return config


def _run_probes(
    config: Config, model: Architecture, folder: RunFolder, reports: dict[str, list[Any]]
) -> None:
    folder.logs.mkdir(parents=True)
    make_live(folder)
    with closing(Janitor()) as janitor, open_launcher(config, folder, janitor) as launcher:
        launcher.reserve(replicas=0)
        listener, ranks = Listener(folder.key.read_bytes(), launcher.ip), config.learner.ranks
        fleet = Fleet(config.faults, launcher.exit_delay_s)
        try:
            for rank in range(ranks):
                launcher.start(spec := _spec_of(rank, config, model, folder, listener, launcher.ip))
                fleet.add(RoleId(spec.kind, spec.index, spec.attempt))
            while len(reports["link"]) < ranks:
                listen(fleet, listener, launcher, lambda kind, row: reports[kind].append(row))
                if fault := fleet.first_fault():
                    name, host = fault.role.id.name, fault.role.process.host
                    log = folder.logs / f"{name}.log"
                    raise RunError(f"The probe on {host} {fault.reason}\nIts log is {log}")
        finally:
            launcher.kill(list(fleet.roles))
            listener.close(flush=False)


def _spec_of(
    rank: int, config: Config, model: Architecture, folder: RunFolder, listener: Listener, ip: str
) -> RoleSpec:
    return RoleSpec(
        kind="learner",
        module=probe.__name__,
        index=rank,
        attempt=0,
        settings=config.model_dump(mode="json"),
        run_dir=str(folder.root),
        staging_dir=str(new_staging_dir()),
        model=ModelFacts(config.model.path, model, [], 0, 0, []),
        resume_step=None,
        unscored=[],
        mode=config.mode,
        driver=listener.address,
        queue="",
        rendezvous=str(folder.live / "probes"),
        ip=ip,
    )
