"""This module checks that SGLang can serve a model, as a replica or as a teacher."""

from asyncrl.config import Config
from asyncrl.launch.preflight.versions import has_own_packages
from asyncrl.models.architecture import GENERAL, check_tensor_parallel
from asyncrl.models.source import ModelSource
from asyncrl.rollout.engines.sglang.model_options import check_model
from asyncrl.rollout.engines.sglang.options import check_sglang, implemented_architectures


def check_sglang_server(config: Config, source: ModelSource, purpose: str) -> list[str]:
    """Check the server that the `rollout` section describes, and return any warnings."""
    model, warnings, implemented = source.architecture, [], None
    check_tensor_parallel(model, "rollout.tensor_parallel", config.rollout.tensor_parallel)
    if not has_own_packages(config, purpose):
        # The nodes of a Ray cluster that is not ours have installations of their own.
        runs_here = purpose != "check" and config.cluster.address is None
        warnings = check_sglang(config, runs_here, may_lack=purpose == "check")
        implemented = implemented_architectures(config) if model.family == GENERAL else None
    check_model(config, source.hf_config.to_dict(), implemented)
    return warnings
