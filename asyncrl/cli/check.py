import contextlib
import json
import sys

from asyncrl.cli.arguments import Json, Settings, config_from
from asyncrl.errors import ConfigError


def check(settings: Settings = None, as_json: Json = False) -> None:
    """Validate the settings, model, data and reward, and say what would run, where."""
    config = config_from(settings)

    from asyncrl.preflight import preflight
    from asyncrl.preflight.describe import describe, describe_as_json, describe_settings

    try:
        with contextlib.redirect_stdout(sys.stderr):  # a reward's file may print as it is imported
            plan = preflight(config, purpose="check")
    except ConfigError:
        if not as_json:
            print("\n".join(describe_settings(config)), flush=True)
        raise
    if as_json:
        print(json.dumps(describe_as_json(plan)))
    else:
        print("\n".join(describe(plan, in_detail=True)))
