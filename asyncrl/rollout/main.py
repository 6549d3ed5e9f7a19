"""The rollouter's entry point. On a replica's further nodes, it only hosts part of the engine."""

from contextlib import closing
from pathlib import Path

from asyncrl.data.render import load_renderer
from asyncrl.envs.episodes import Episodes
from asyncrl.rewards.load import reward_pool
from asyncrl.role import Role
from asyncrl.rollout.engines import start_engine, start_sglang_server
from asyncrl.rollout.rollouter import Rollouter
from asyncrl.weights.followers import Followers, follow
from asyncrl.weights.receiver import WeightReceiver


def main(role: Role) -> None:
    spec, pulse = role.spec, role.pulse
    leader_address = Path(f"{spec.rendezvous}.leader")
    followers = None
    if spec.node == 0 and spec.nodes > 1:
        followers = Followers(spec.nodes - 1, leader_address, role.key, spec.ip)
    weights = WeightReceiver(
        role.staging / "weights", role.key, spec.model.architecture, pulse.advance, followers
    )
    if spec.node > 0:
        server = start_sglang_server(role)
        pulse.doing = f"hosting part of rollout-{spec.index}'s engine"
        pulse.announce_ready()
        follow(leader_address, role.key, weights.fetch, lambda: server.check(owes_answer=False))
        return

    config, episodes = role.config, None
    rewards = reward_pool(config.reward, config.faults.start_s)
    if config.env.has_episodes:
        renderer = load_renderer(role.folder.model_files, config.data, spec.model.tools)
        episodes = Episodes(config.env, renderer, config.faults.start_s)
    pulse.doing = f"starting its {config.rollout.engine} engine"
    with closing(rewards), closing(start_engine(role)) as engine:
        Rollouter(role, engine, weights, rewards, episodes).serve()
