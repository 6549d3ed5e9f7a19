"""`asyncrl check` makes the checks that precede a run, and starts nothing."""

import contextlib
import json
import sys

from asyncrl.cli.arguments import Json, Settings, config_from
from asyncrl.errors import ConfigError


def check(settings: Settings = None, as_json: Json = False) -> None:
    """Validate the settings, model, data and reward, and say what would run, where."""
    config = config_from(settings)

    from asyncrl.launch.preflight import preflight
    from asyncrl.launch.preflight.describe import describe, describe_as_json, describe_settings

    try:
        with contextlib.redirect_stdout(sys.stderr):  # a reward's file may print as it is imported
            checked = preflight(config, purpose="check")
    except ConfigError:
        if not as_json:
            print("\n".join(describe_settings(config)), flush=True)
        raise
    if as_json:
        print(json.dumps(describe_as_json(checked)))
    else:
        print("\n".join(describe(checked, in_detail=True)))
