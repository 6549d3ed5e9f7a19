"""This module works out what a run's objective needs of the rollouter and of the learner."""

from dataclasses import dataclass

from asyncrl.algo.streams import Stream, all_streams
from asyncrl.config import Config
from asyncrl.config.algo import LOSSES
from asyncrl.errors import ConfigError


@dataclass(frozen=True)
class Needs:
    """This record joins what the loss declares with what the other settings add to it."""

    streams: tuple[Stream, ...]
    passes_every_response: bool  # even a response without an advantage can have a gradient
    keeps_groups_together: bool  # a group's responses are all in one micro-batch
    keeps_episodes_together: bool  # and so are an episode's sequences, which count as one response
    shares_prefixes: bool
    loss_may_read_layers: bool  # if so, the last stage gets the values of every layer

    @property
    def has_reference(self) -> bool:
        """Return whether the learner keeps the starting weights, for a reference forward pass."""
        return any(not stream.travels for stream in self.streams)

    def needs_pass(self, advantage: float) -> bool:
        """Say whether the learner has to run the model on a response with this advantage."""
        return self.passes_every_response or advantage != 0


def needs_of(config: Config) -> Needs:
    """Return the needs of the objective that these settings describe."""
    algo, declared, known = config.algo, config.algo.loss_needs, all_streams()
    if unknown := [name for name in declared.streams if name not in known]:
        raise ConfigError(
            f"The loss {algo.method.loss} needs the stream {unknown[0]}, but the streams are "
            f"{', '.join(known)}."
        )
    streams = tuple(x for x in known.values() if x.name in declared.streams or x.is_wanted(config))
    is_regularised = bool(algo.kl_coef or algo.entropy_coef)
    # A shared token is computed once, so the model could see only one response's value for it.
    can_share = not any(stream.is_read_by_model for stream in streams)
    return Needs(
        streams=streams,
        passes_every_response=is_regularised or declared.every_response or declared.whole_groups,
        keeps_groups_together=declared.whole_groups,
        keeps_episodes_together=_sees_whole_responses(config),
        shares_prefixes=config.learner.share_prefixes and can_share,
        loss_may_read_layers=algo.method.loss not in LOSSES
        or any(known[name].is_by_layer for name in declared.streams),
    )


def _sees_whole_responses(config: Config) -> bool:
    """Say whether the update depends on sums over responses. A user's loss may take such sums."""
    algo, loss = config.algo, config.algo.method.loss
    return (
        loss == "gspo"
        or loss not in LOSSES
        or algo.method.aggregation == "sequence_mean"
        or algo.correction == "sequence"
        or algo.reject_beyond is not None
        or algo.ess_scaled_lr
    )
