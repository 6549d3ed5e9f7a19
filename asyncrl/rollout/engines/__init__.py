"""The engines that sample tokens. Each is imported only when it is chosen."""

from asyncrl.role import Role
from asyncrl.rollout.engines.interface import Engine


def start_engine(role: Role) -> Engine:
    config, model = role.config, role.spec.model
    # Replicas with one seed would sample the same responses, and so would a restarted run.
    seed = hash((config.run.seed, role.spec.index, role.spec.attempt, role.spec.resume_step or 0))
    seed %= 2**31
    if config.rollout.engine == "sglang":
        from asyncrl.rollout.engines.sglang.engine import SglangEngine
        from asyncrl.rollout.engines.sglang.server import Server

        log = role.folder.logs / f"{role.spec.name}-sglang.log"
        server = Server(config, model, role.folder.model_files, role.staging, log, seed)
        return SglangEngine(server, model)

    from asyncrl.rollout.engines.embedded import EmbeddedEngine

    return EmbeddedEngine(config, model, role.folder.model_files, seed)
