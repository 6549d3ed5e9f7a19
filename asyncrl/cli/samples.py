"""`asyncrl samples` prints the responses that a run has trained on."""

import dataclasses
import itertools
import json
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from asyncrl.cli.arguments import RunArgument, folder_from
from asyncrl.config import load_config
from asyncrl.config.algo import RETURN_ADVANTAGES
from asyncrl.records.folder import RunFolder
from asyncrl.records.terminal import as_text, discard_output

if TYPE_CHECKING:
    from asyncrl.commands.samples import DecodedResponse, Selection

SHOWN_TO_PEOPLE = 5
NOT_RECORDED = (*RETURN_ADVANTAGES, "none")  # With these, only the learner knows the advantages.


def samples(
    run: RunArgument,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Show this step. The default is the newest step that has a matching response, "
            "or with `--json`, every step.",
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Show only the data source with this name or file name."),
    ] = None,
    min_reward: Annotated[
        float | None, typer.Option(metavar="X", help="Show only rewards of at least X.")
    ] = None,
    max_reward: Annotated[
        float | None, typer.Option(metavar="X", help="Show only rewards of at most X.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help=f"Show at most N responses. The default is {SHOWN_TO_PEOPLE}, or with `--json`, "
            "all of them.",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each response as a line of JSON.")
    ] = False,
) -> None:
    """Show the responses that a run has trained on, as text.

    The run may be live. In an episode, the model's turns are told apart from what tools or the
    environment added.

    Examples:

        asyncrl samples runs/a
        asyncrl samples runs/a --step 20 --source math --max-reward 0
        asyncrl samples runs/a --json > responses.jsonl
    """
    folder = folder_from(run)

    from asyncrl.commands.samples import Selection, recorded_steps

    lowest = -math.inf if min_reward is None else min_reward
    wanted = Selection(step, source, lowest, math.inf if max_reward is None else max_reward)
    texts: Iterator[str]
    if as_json:
        texts = itertools.islice(_as_json(folder, wanted), limit)
    else:
        texts = _for_people(folder, wanted, limit or SHOWN_TO_PEOPLE)
    has_printed = False
    try:
        for text in texts:
            print(text, flush=True)
            has_printed = True
    except BrokenPipeError:  # The reader has seen enough, as `head` has.
        discard_output(sys.stdout)
        return
    if not has_printed:
        note = "No response matches." if recorded_steps(folder) else "The run has no samples yet."
        print(note, file=sys.stderr)


def _as_json(folder: RunFolder, wanted: "Selection") -> Iterator[str]:
    from asyncrl.commands.samples import SampleDecoder, matches

    decoder = None  # A run that has no samples yet may have no tokenizer either.
    for found in matches(folder, wanted, newest_first=False):
        decoder = decoder or SampleDecoder(folder)
        for response in decoder.responses(found):
            yield json.dumps(msgspec.to_builtins(response))


def _for_people(folder: RunFolder, wanted: "Selection", limit: int) -> Iterator[str]:
    """The responses are spread over the step, since neighbours answer the same prompt."""
    from asyncrl.commands.samples import SampleDecoder, matches

    if found := next(matches(folder, wanted, newest_first=True), None):
        total = len(found.responses)
        count = min(limit, total)
        spread = [found.responses[number * total // count] for number in range(count)]
        responses = SampleDecoder(folder).responses(dataclasses.replace(found, responses=spread))
        is_recorded = load_config(folder.config).algo.method.advantage not in NOT_RECORDED
        yield from (_described(response, is_recorded) for response in responses)
        more = f" To see them all, add --limit {total}." if count < total else ""
        yield f"Shown: {count} of {total} matching responses in step {found.step}.{more}"


def _described(response: "DecodedResponse", with_advantage: bool) -> str:
    """Only the labels start at the margin, so that no text can pass for one."""
    from asyncrl.models.images import shorten_placeholders

    figures = []
    if response.reward is not None:
        figures += [f"reward {response.reward:.4g}"]
        figures += [f"advantage {response.advantage:.3g}"] * with_advantage
    figures += [f"{name} {x:.4g}" for name, x in response.scores.items() if x is not None]
    place = f"step {response.step} | row {response.row} of {response.source}"
    lines = [" | ".join([f"=== {place}", *figures, f"finish {response.finish}"])]
    for number, sequence in enumerate(response.sequences):
        label = f"prompt of sequence {number}" if response.sequences[1:] else "prompt"
        texts = [(label, shorten_placeholders(sequence.prompt))]
        for by, text in texts + [(part.by, part.text) for part in sequence.parts]:
            lines += [f"{by}:", *(f"    {line}" for line in text.split("\n"))]
    return as_text("\n".join(lines) + "\n")
