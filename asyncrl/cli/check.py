import contextlib
import json
import sys

from asyncrl.cli.arguments import Json, Settings, config_from


def check(settings: Settings = None, as_json: Json = False) -> None:
    """Validate the settings, model, data and reward, and say what would run."""
    config = config_from(settings)

    from asyncrl.preflight import preflight
    from asyncrl.preflight.describe import describe, describe_as_json

    with contextlib.redirect_stdout(sys.stderr):  # a reward's file may print as it is imported
        plan = preflight(config)
    if as_json:
        print(json.dumps(describe_as_json(plan), default=str))
    else:
        print("\n".join(describe(plan)))
