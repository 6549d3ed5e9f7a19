"""The rollouter starts here. On a replica's further nodes, it only hosts part of the engine."""

import functools
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from asyncrl.errors import RunError
from asyncrl.models.architecture import weight_bytes
from asyncrl.role import Role
from asyncrl.rollout.engines import start_engine, start_sglang_server
from asyncrl.rollout.rollouter import Rollouter, SourceRunners
from asyncrl.tasks.data.render import load_renderer
from asyncrl.tasks.envs.episodes import Episodes
from asyncrl.tasks.rewards.load import group_pool, reward_pool
from asyncrl.tasks.rewards.scorers import Scorer
from asyncrl.weights.collective_receiver import CollectiveReceiver, PendingBroadcast
from asyncrl.weights.followers import Followers, follow
from asyncrl.weights.receiver import ReceiverLocation, WeightReceiver
from asyncrl.weights.transport import frozen_bytes
from asyncrl.wire.messages import ReplicaHello


def main(role: Role) -> None:
    spec, heartbeat = role.spec, role.heartbeat
    check_room_to_stage(role)
    if spec.node > 0:
        server = start_sglang_server(role)
        heartbeat.doing = f"hosting part of rollout-{spec.index}'s engine"
        heartbeat.announce_ready()
        fetch = _stager(role, followers=None).fetch
        follow(_leader_address(role), role.key, fetch, lambda: server.check(owes_answer=False))
        return

    with ExitStack() as stack:
        runners = start_runners(role, stack)
        heartbeat.doing = f"starting its {role.config.rollout.engine} engine"
        engine = stack.enter_context(closing(start_engine(role)))
        rollouter = Rollouter(role, engine, _receiver(role), runners)
        stack.callback(rollouter.gate.close)
        rollouter.serve()


def start_runners(role: Role, stack: ExitStack) -> list[SourceRunners]:
    """Start what plays and scores each source, until `stack` closes. Equal sections share it."""
    config, folder, say = role.config, role.folder, role.heartbeat.say
    start_s, say_once = config.faults.start_s, functools.partial(say, once=True)
    pools: dict[str, Scorer] = {}  # Training and evaluation share a judge's limit on requests.
    scorers: dict[str, SourceRunners] = {}  # by the `reward` section
    players: dict[str, Episodes] = {}  # by the `env` section
    runners = []
    for task, tools in zip(config.tasks(), role.spec.model.tools, strict=True):
        reward, env = task.reward.model_dump_json(), task.env.model_dump_json()
        if reward not in scorers:
            if (shared := task.reward.in_evaluation().model_dump_json()) not in pools:
                pools[shared] = reward_pool(task.reward, start_s, folder.live, say)
                stack.callback(pools[shared].close)
            pool, groups = pools[shared], None
            if task.reward.scores_groups:
                groups = stack.enter_context(closing(group_pool(task.reward, start_s, pool)))
            scorers[reward] = SourceRunners(pool, group_rewards=groups)
        if task.env.has_episodes and env not in players:
            renderer = load_renderer(folder.model_files, config.data, tools)
            episodes = Episodes(task.env, renderer, start_s, say_once)
            players[env] = stack.enter_context(closing(episodes))
        runners.append(replace(scorers[reward], episodes=players.get(env)))
    return runners


def check_room_to_stage(role: Role) -> None:
    """Refuse shared memory that is too small for the weights.

    Its size counts, not what is free: another replica here may have staged our copy already.
    """
    needed = weight_bytes(role.spec.model.architecture, role.config.weights.dtype)
    needed += frozen_bytes(role.config, role.spec.model.architecture)
    size = shutil.disk_usage(role.staging).total  # 0 if it has no limit
    if role.config.weights.transport == "staged" and 0 < size < needed:
        raise RunError(
            f"/dev/shm holds {size / 2**30:,.2f} GiB, and a replica stages {needed / 2**30:,.2f} "
            "GiB of weights there. Make it twice that large (in Docker, with --shm-size)."
        )


def _receiver(role: Role) -> WeightReceiver | CollectiveReceiver:
    spec, config, followers = role.spec, role.config, None
    if config.weights.transport == "collective":
        backend = "nccl" if config.run.device == "cuda" else "gloo"
        ranks, timeout_s = config.rollout.tensor_parallel, config.faults.frozen_s
        blank = PendingBroadcast(config.weights.dtype, backend, ranks, timeout_s, stages=[])
        hello = ReplicaHello(spec.name, spec.attempt)
        return CollectiveReceiver(hello, role.key, spec.model.architecture, blank)
    if spec.nodes > 1:
        followers = Followers(spec.nodes - 1, _leader_address(role), role.key, spec.ip)
    return _stager(role, followers)


def _stager(role: Role, followers: Followers | None) -> WeightReceiver:
    location = ReceiverLocation(role.staging / "weights", role.spec.ip, host=role.spec.ip)
    model = role.spec.model.architecture
    return WeightReceiver(location, role.key, model, role.heartbeat.advance, followers)


def _leader_address(role: Role) -> Path:
    return Path(f"{role.spec.rendezvous}.leader")
