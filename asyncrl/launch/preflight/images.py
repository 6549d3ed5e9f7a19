"""This module checks the settings for images against the model and the data."""

from asyncrl.config import Config
from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.models.processor import PROCESSOR_FILES, ImageLayouts
from asyncrl.models.source import ModelSource
from asyncrl.tasks.data.prepare import Prepared


def image_layouts_of(config: Config, source: ModelSource) -> ImageLayouts | None:
    """Return how the model lays images out in a prompt, or None if it has no vision tower."""
    data, token = config.data, source.architecture.image_token
    if token is None:
        has_key = any(x.image_key for x in [*data.train_sources(), *data.eval_sets(config.eval)])
        if has_key or data.image_args:
            setting = "data.image_key" if has_key else "data.image_args"
            raise ConfigError(f"{setting} is set, and the model has no vision tower.")
        return None
    folder = source.folders.first_with(*PROCESSOR_FILES)
    layouts = ImageLayouts(folder, source.hf_config, source.tokenizer, token, data.image_args)
    if data.image_args:
        layouts.check()
    return layouts


def check_image_keys(sources: list[DataSource], prepared: list[Prepared]) -> None:
    """Raise `ConfigError` for an `image_key` that no row has. Rows of text may well lack it."""
    pairs = list(zip(sources, prepared, strict=True))
    found = {source.image_key for source, x in pairs if x.images and x.images.columns}
    for source, each in pairs:
        if source.image_key and source.image_key not in found:
            raise ConfigError(
                f"data.image_key: no row of {source.path} has {source.image_key}. The first row's "
                f"columns are {', '.join(each.first_row)}."
            )
