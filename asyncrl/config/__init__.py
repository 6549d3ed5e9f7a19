"""The settings: their schema, and how files and overrides become a `Config`."""

from asyncrl.config.load import dump_config, load_config
from asyncrl.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
