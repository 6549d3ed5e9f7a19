"""This module says which numbers of data-parallel copies fit the learner's GPUs."""

from dataclasses import dataclass
from typing import Self

from asyncrl.commands.plan.costs import DTYPE, Gpu
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.memory import GIB, LEARNER_REMEDY, Memory, estimate_memory
from asyncrl.models.architecture import Architecture
from asyncrl.models.source import open_architecture


@dataclass(frozen=True)
class LearnerFit:
    """The estimates are those of `asyncrl check`. A distributed optimizer shrinks with copies."""

    config: Config
    model: Architecture
    longest_prompt: int
    gpu_gib: float

    @classmethod
    def of(cls, config: Config, gpu: Gpu | None, longest_prompt: int) -> Self | None:
        """Return None if neither `cluster.gpu_memory_gb` nor `--costs` gives a GPU's memory."""
        stated = config.cluster.gpu_memory_gb
        gpu_gib = gpu.memory / 1e9 if gpu and stated is None else stated  # as data sheets count
        if not gpu_gib:
            return None
        return cls(
            config, open_architecture(config.model, config.learner.layers), longest_prompt, gpu_gib
        )

    def holds_state(self, copies: int) -> bool:
        return self._memory(copies).learner_state <= self.gpu_gib * GIB

    def unfit_among(self, counts: list[int]) -> list[int]:
        """Return the counts to leave out. Activations count too, unless that would leave none."""
        unfit = [
            copies
            for copies, memory in zip(counts, map(self._memory, counts), strict=True)
            if memory.learner_state + memory.learner_activations > self.gpu_gib * GIB
        ]
        if unfit == counts:
            unfit = [copies for copies in counts if not self.holds_state(copies)]
        if unfit == counts:
            raise ConfigError(
                f"No split of these GPUs fits the learner: even with {max(counts)} copies, its "
                f"weights and optimizer take {self._memory(max(counts)).learner_state / GIB:,.1f} "
                f"GiB on each GPU, which has {self.gpu_gib:g} GiB. {LEARNER_REMEDY}."
            )
        return unfit

    def _memory(self, copies: int) -> Memory:
        config = self.config.model_copy(deep=True)
        config.learner.data_parallel = copies
        for section in (config.learner, config.rollout, config.weights):
            section.dtype = DTYPE if section.dtype == "auto" else section.dtype
        return estimate_memory(config, self.model, self.longest_prompt)
