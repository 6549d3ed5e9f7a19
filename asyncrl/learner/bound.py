"""The learner's own check of the staleness bound, which does not rely on the scheduler."""

import numpy as np

from asyncrl.errors import RunError
from asyncrl.trajectory import Group


def check_bound(groups: list[Group], version: int) -> None:
    """Raise if training `version` on these groups would take a token of a lag out of bounds."""
    for group in groups:
        for sequence in (x for response in group.trajectories for x in response.sequences):
            lags = version - np.asarray(sequence.versions)[sequence.loss_mask]
            is_wrong = (lags < 0) if group.excused else (lags < 0) | (lags > group.max_lag)
            if is_wrong.any():
                raise RunError(
                    f"Step {version + 1} was given a token at lag {lags[is_wrong][0]} in group "
                    f"{group.id}, which was admitted at staleness.max_lag={group.max_lag}. The "
                    "learner did not train on it. This is a bug in asyncrl, so please report it."
                )
