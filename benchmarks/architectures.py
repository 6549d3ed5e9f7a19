"""Run the parity check on the default config of each causal architecture that transformers has."""

import argparse
import time
from collections import defaultdict

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from asyncrl import ConfigError, load_config
from asyncrl.models.architecture import PACKED
from asyncrl.models.general.family import attention_of
from asyncrl.models.miniature import make_miniature
from asyncrl.models.route import choose_route
from asyncrl.models.shrinking import Shrinking
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.embedded_check import choose_engine_attention


def outcome_of(name: str) -> tuple[str, str]:
    """Return what the check decides for the learner and the embedded engine, and any reason."""
    try:
        hf_config = transformers.AutoConfig.for_model(name)
    except Exception as error:
        return "no default config", repr(error)
    try:
        model, _ = choose_route(hf_config, "transformers")
        miniature = make_miniature(hf_config, model, Shrinking())
        facts = ModelFacts("", model, [], 0, 0, [])
        engine, _ = choose_engine_attention(load_config(), facts, miniature)
    except ConfigError as refusal:
        return "not causal" if "causal" in str(refusal) else "refused", str(refusal)
    paths = ["packed" if x == PACKED else "plain" for x in (attention_of(model), engine)]
    return "learner {}, engine {}".format(*paths), ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    transformers.logging.set_verbosity_error()
    outcomes = defaultdict(list)
    for name in parser.parse_args().names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        began = time.process_time()
        outcome, reason = outcome_of(name)
        outcomes[outcome].append(name)
        reason = " ".join(reason.split())[:300]
        print(f"{name}: {outcome} in {time.process_time() - began:.1f} s. {reason}", flush=True)
    for outcome, names in sorted(outcomes.items()):
        print(f"{len(names):>4} {outcome}")


if __name__ == "__main__":
    main()
