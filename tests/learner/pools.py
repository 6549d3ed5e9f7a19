"""This module runs learners of any layout, each on the running ranks of its size."""

from asyncrl import load_config
from asyncrl.launch.preflight.resolve import resolve_device
from asyncrl.models.source import open_architecture
from tests.learner.common import SETTINGS
from tests.learner.ranks import Ranks


class Learners:
    """These learners share one installation, and keep a pool for each number of ranks."""

    def __init__(self, tmp_path_factory, megatron=None, emulated_gpu=None, settings=()):
        self._folders, self._installation = tmp_path_factory, (megatron, emulated_gpu)
        self._settings, self._pools = [*SETTINGS, *settings], {}

    def __call__(self, folder, overrides, steps, **options):
        """Train, and merge the ranks' results."""
        return self._use(Ranks.train, folder, overrides, steps, **options)

    def each(self, function, folder, overrides, *arguments):
        """Return each rank's result of `function(config, model, *arguments)`."""

        def call(ranks, config, model):
            return ranks.call(function, config, model, *arguments)

        return self._use(call, folder, overrides)

    def config_of(self, folder, overrides):
        config = load_config(None, [*self._settings, f"model.path={folder}", *overrides])
        resolve_device(config, has_gpus=False)
        return config

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()

    def _use(self, method, folder, overrides, *arguments, model=None, **options):
        config = self.config_of(folder, overrides)
        count, model = (
            config.learner.ranks,
            model or open_architecture(config.model, config.learner.layers),
        )
        if count not in self._pools:
            store = self._folders.mktemp("ranks") / "store"
            self._pools[count] = Ranks(count, store, *self._installation)
        try:
            return method(self._pools[count], config, model, *arguments, **options)
        except BaseException:
            self._pools.pop(count).close()
            raise
