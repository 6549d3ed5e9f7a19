"""`asyncrl check` makes the checks that precede a run, and shows what the model will see."""

import contextlib
import json
import sys
from dataclasses import replace

from asyncrl.cli.arguments import Json, Settings, Sft, config_from
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError
from asyncrl.records.terminal import as_text


def check(settings: Settings = None, as_json: Json = False, sft: Sft = False) -> None:
    """Validate the settings, model, data and reward without training.

    The output shows what the model will see, where each process would run, and about how much
    memory it would need. The check needs no GPU, and only the model's config and tokenizer.

    Example:

        asyncrl check my.yaml rollout.replicas=4
    """
    config = config_from(settings, mode=Mode.SUPERVISED if sft else None)

    from asyncrl.commands.references import score_references
    from asyncrl.launch.preflight import preflight
    from asyncrl.launch.preflight.describe import describe, describe_as_json, describe_settings

    try:
        with contextlib.redirect_stdout(sys.stderr):  # a reward's file may print as it is imported
            checked = preflight(config, purpose="check")
            references = [] if config.is_supervised else score_references(checked)
    except ConfigError:
        if not as_json:
            print("\n".join(describe_settings(config)), flush=True)
        raise
    doubts = [warning for each in references for warning in each.warnings]
    checked = replace(checked, warnings=checked.warnings + doubts)
    scored = [each.as_json() for each in references]
    if as_json:
        print(json.dumps(describe_as_json(checked) | {"reference_rewards": scored}))
    else:
        print(as_text("\n".join(describe(checked, in_detail=True, references=scored))))
