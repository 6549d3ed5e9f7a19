"""Engines sample tokens. Each is imported only when it is chosen."""

from asyncrl.algo.needs import needs_of
from asyncrl.algo.streams import FromEngine, routes
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.models.images import ImageReader
from asyncrl.role import Role
from asyncrl.rollout.engines.interface import Engine
from asyncrl.rollout.engines.sglang.image_files import ImageFiles
from asyncrl.rollout.engines.sglang.server import Server, ServerNode

REPORTED_STREAMS = {"embedded": [], "sglang": [routes.STREAM.name]}


def start_engine(role: Role) -> Engine:
    if role.config.rollout.engine == "sglang":
        from asyncrl.rollout.engines.sglang.engine import SglangEngine

        keeps_cache = role.config.weights.cache == "keep"
        reader = ImageReader(role.folder.model_files, role.folder.images)
        images = ImageFiles(reader, role.staging / "images", role.config.rollout.dtype)
        return SglangEngine(start_sglang_server(role), role.spec.model, keeps_cache, images)

    from asyncrl.rollout.engines.embedded import EmbeddedEngine

    files = role.folder.model_files
    engine = EmbeddedEngine(role.config, role.spec.model, files, _seed(role), role.open_images())
    for warning in engine.warnings:
        role.heartbeat.say(warning)
    return engine


def check_reports_streams(config: Config) -> None:
    """Refuse to train with an engine that would leave a stream at its fill value."""
    engine = config.rollout.engine
    for stream in needs_of(config).streams:
        if isinstance(stream.source, FromEngine) and stream.name not in REPORTED_STREAMS[engine]:
            raise ConfigError(
                f"The settings want the stream {stream.name}, which the {engine} engine does not "
                "report."
            )


def start_sglang_server(role: Role) -> Server:
    spec, folder = role.spec, role.folder
    log = folder.logs / f"{spec.name}-sglang.log"
    part = ServerNode(spec.node, spec.nodes, spec.ip, spec.rendezvous) if spec.nodes > 1 else None
    return Server(role.config, spec.model, folder.model_files, role.staging, log, _seed(role), part)


def _seed(role: Role) -> int:
    """Replicas with one seed would sample the same responses, and so would a restarted run."""
    spec = role.spec
    return hash((role.config.run.seed, spec.index, spec.attempt, spec.resume_step or 0)) % 2**31
