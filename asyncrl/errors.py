"""The two errors that reach users."""


class ConfigError(ValueError):
    """Bad settings or input, found before any role starts. The command line exits with 2."""


class RunError(RuntimeError):
    """The run failed, and a restart would not help. The command line exits with 1."""
