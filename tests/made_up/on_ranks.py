"""Each learner rank runs this to train with the made-up stream and losses."""

import unittest.mock

from asyncrl.config.algo import LOSSES
from asyncrl.tasks.user_code import import_name
from tests.learner import ranks
from tests.made_up import made_up_streams_visible


def train_and_watch(config, model, packed_steps, declared=None):
    """Return each step's results, and what the loss saw. `declared` is the loss's `LossNeeds`."""
    seen = import_name("algo.loss", config.algo.loss).__globals__["SEEN"]
    seen.clear()
    declarations = {config.algo.loss: declared} if declared else {}
    with made_up_streams_visible(), unittest.mock.patch.dict(LOSSES, declarations):
        return ranks.train(config, model, packed_steps), seen
