"""This module works out what a run's objective needs of the rollouter and of the learner."""

from dataclasses import dataclass

from asyncrl.algo.streams import Stream, all_streams, token_advantages
from asyncrl.config import Config
from asyncrl.config.algo import LOSSES, RETURN_ADVANTAGES
from asyncrl.errors import ConfigError
from asyncrl.trajectory import Trajectory


@dataclass(frozen=True)
class Needs:
    """This record joins what the loss declares with what the other settings add to it."""

    streams: tuple[Stream, ...]
    passes_every_response: bool  # even a response without an advantage can have a gradient
    has_critic: bool
    trains_on_pairs: bool  # the loss sees each pair of responses as a whole group
    keeps_groups_together: bool  # a group's responses are all in one micro-batch
    keeps_episodes_together: bool  # and so are an episode's sequences, which count as one response
    shares_prefixes: bool
    loss_may_read_layers: bool  # if so, the last stage gets the values of every layer

    @property
    def has_reference(self) -> bool:
        """Return whether the learner keeps other weights, for a reference forward pass."""
        return any(not stream.travels for stream in self.streams)

    @property
    def reads_first_weights(self) -> bool:
        """A resume reads them too, as the reference or for a critic that the checkpoint lacks."""
        return self.has_reference or self.has_critic

    def needs_pass(self, advantage: float) -> bool:
        """Say whether the learner has to run the model on a response with this advantage."""
        return self.passes_every_response or advantage != 0

    def trains_on(self, response: Trajectory) -> bool:
        """Say the same of a whole response, whose tokens may have advantages that add up to 0."""
        has_own = any(token_advantages.STREAM.name in x.streams for x in response.sequences)
        return has_own or self.needs_pass(response.advantage)


def needs_of(config: Config) -> Needs:
    """Return the needs of the objective that these settings describe."""
    algo, declared, known = config.algo, config.algo.loss_needs, all_streams()
    if unknown := [name for name in declared.streams if name not in known]:
        raise ConfigError(
            f"The loss {algo.method.loss} needs the stream {unknown[0]}, but the streams are "
            f"{', '.join(known)}."
        )
    streams = tuple(x for x in known.values() if x.name in declared.streams or x.is_wanted(config))
    # With any of these, a response's gradient does not follow from its advantage in the queue.
    has_more_signal = (
        bool(algo.kl_coef or algo.kl_reward_coef or algo.entropy_coef)
        or algo.method.advantage in RETURN_ADVANTAGES
        or algo.method.whiten
        or config.distils
    )
    # A shared token is computed once, so the model could see only one response's value for it.
    can_share = not any(stream.is_read_by_model for stream in streams)
    return Needs(
        streams=streams,
        passes_every_response=has_more_signal or declared.every_response or declared.whole_groups,
        has_critic=algo.method.advantage == "gae",
        trains_on_pairs=declared.pairs,
        keeps_groups_together=declared.whole_groups or declared.pairs,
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
        or algo.kl_reward_coef > 0
    )
