"""The groups that a simulation samples: from a past run, a file of lengths, or quantiles."""

import itertools
import re
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from asyncrl.algo.needs import needs_of
from asyncrl.algo.pairs import pairs_of
from asyncrl.config import Config, load_config
from asyncrl.config.algo import RETURN_ADVANTAGES
from asyncrl.errors import ConfigError
from asyncrl.records.folder import RunFolder, runs_at
from asyncrl.records.samples import read_groups
from asyncrl.trajectory import Trajectory

DRAWN_GROUPS = 20_000  # a longer simulation uses the same groups again
STEPS_READ = 200
USUAL_BETWEEN = 0.5
EXAMPLE = "p10=170,p50=470,p90=1000,p99=2700,max=10000"


class GroupShape(NamedTuple):
    """The sizes of one group in tokens, which are all that a simulation or a benchmark needs."""

    prompt: int
    lengths: list[int]
    has_signal: bool = True  # a group without a signal gets no forward and backward pass
    # With a signal, this share of the responses gets a pass. The others are in no pair, or they
    # have the reward of ReMax's greedy response.
    with_pass: float = 1.0

    def length_of(self, index: int) -> int:
        """ReMax's greedy response comes after the others, and is as long as the first."""
        return self.lengths[index % len(self.lengths)]

    def passed(self, in_pairs: bool) -> int:
        """Count the responses that get a pass, which are taken to be the group's first."""
        count = round(self.has_signal * self.with_pass * len(self.lengths))
        return count - count % 2 if in_pairs else count


def draw_workload(config: Config, source: str, prompt_tokens: int) -> list[GroupShape]:
    """Draw groups of the configured size from the source that `--lengths` names."""
    chance, path = np.random.default_rng(config.run.seed), Path(source).expanduser()
    size, needs = config.batch.samples_per_prompt, needs_of(config)
    if re.match(r"(p[\d.]+|max|between)\s*=", source):
        rows = _from_quantiles(source, size, chance).tolist()
        shapes = [GroupShape(prompt_tokens, lengths) for lengths in rows]
    elif runs := runs_at(path):
        shapes = _resample(shapes_of_run(runs[0], in_pairs=needs.trains_on_pairs), size, chance)
    else:
        shapes = _resample(_from_file(path, prompt_tokens), size, chance)
    if needs.passes_every_response:
        shapes = [GroupShape(shape.prompt, shape.lengths) for shape in shapes]
    limit = config.rollout.max_new_tokens
    return [x._replace(lengths=[min(max(n, 1), limit) for n in x.lengths]) for x in shapes]


def _resample(known: list[GroupShape], size: int, chance: np.random.Generator) -> list[GroupShape]:
    shapes = []
    are_single = all(len(shape.lengths) == 1 for shape in known)
    for places in chance.integers(2**31, size=(DRAWN_GROUPS, size)).tolist():
        shape = known[places[0] % len(known)]
        if are_single:
            shape = shape._replace(lengths=[known[at % len(known)].lengths[0] for at in places])
        elif len(shape.lengths) != size:
            lengths = [shape.lengths[at // len(known) % len(shape.lengths)] for at in places]
            shape = shape._replace(lengths=lengths)
        shapes.append(shape)
    return shapes


def shapes_of_run(
    folder: RunFolder, last_steps: int | None = STEPS_READ, in_pairs: bool = False
) -> list[GroupShape]:
    """Read the shapes of a run's trained groups, in the order of the groups' numbers.

    With `in_pairs`, the shapes are for a preference loss, whatever loss the run had.
    """
    shapes: dict[int, GroupShape] = {}
    estimator = load_config(folder.config).algo.method.advantage
    for file in folder.sample_files()[-(last_steps or 0) :]:
        for group in read_groups(file):
            share = _share_with_pass(group.trajectories, estimator, in_pairs)
            shape = shapes.setdefault(
                group.id, GroupShape(len(group.prompt.tokens), [], share > 0, share or 1.0)
            )
            shape.lengths.extend(
                sum(len(x.tokens) for x in each.sequences) for each in group.trajectories
            )
    if not shapes:
        raise ConfigError(f"--lengths: {folder.root} has no samples yet.")
    return [shapes[number] for number in sorted(shapes)]


def _share_with_pass(responses: list[Trajectory], estimator: str, in_pairs: bool) -> float:
    """Return the share of a past group that has a signal. `estimator` gave it its advantages."""
    if in_pairs and len(responses) > 1:
        return 2 * len(pairs_of(responses)) / len(responses)
    if in_pairs or estimator in (*RETURN_ADVANTAGES, "none"):  # Its advantages compare nothing.
        return float(len(responses) == 1 or len({x.reward for x in responses}) > 1)
    share = sum(bool(response.advantage) for response in responses) / len(responses)
    return share if estimator == "remax" else float(share > 0)


def _from_file(path: Path, prompt_tokens: int) -> list[GroupShape]:
    try:
        content = path.read_bytes()
        is_utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        lines = content.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    except (OSError, ValueError):
        raise ConfigError(
            f"--lengths: {path} is no run, no text file, and not quantiles such as {EXAMPLE}."
        ) from None
    shapes = []
    for number, line in enumerate(lines, start=1):
        words = re.findall(r"[^\s,;\[\]]+", line)
        if not all(word.isdecimal() and len(word) < 10 for word in words):
            raise ConfigError(f"--lengths: line {number} of {path} is not whole numbers of tokens.")
        if words:
            shapes.append(GroupShape(prompt_tokens, [int(word) for word in words]))
    if not shapes:
        raise ConfigError(f"--lengths: {path} is empty.")
    return shapes


def _from_quantiles(text: str, size: int, chance: np.random.Generator) -> np.ndarray:
    """Draw lengths by mapping normal scores, which a group partly shares, through the quantiles."""
    try:
        values = {k.strip(): float(v) for k, v in (part.split("=") for part in text.split(","))}
        between, longest = values.pop("between", USUAL_BETWEEN), values.pop("max", 1e9)
        points = sorted(
            (NormalDist().inv_cdf(float(key.removeprefix("p")) / 100), length)
            for key, length in values.items()
        )
    except ValueError:
        raise ConfigError(f"--lengths: quantiles look like {EXAMPLE}, not {text}.") from None
    rise = all(a[0] < b[0] and 1 <= a[1] <= b[1] <= longest for a, b in itertools.pairwise(points))
    if len(points) < 2 or not rise or not 0 <= between <= 1 or longest > 1e9:
        raise ConfigError(
            "--lengths takes two or more quantiles that rise from 1 to at most max, and a between "
            "from 0 to 1."
        )
    scores, logs = np.array([z for z, _ in points]), np.log([length for _, length in points])
    # Beyond the outer quantiles, the outer slopes continue.
    slopes = np.diff(logs) / np.diff(scores)
    scores = np.array([scores[0] - 10, *scores, scores[-1] + 10])
    logs = np.array([logs[0] - 10 * slopes[0], *logs, logs[-1] + 10 * slopes[-1]])
    drawn = between**0.5 * chance.standard_normal((DRAWN_GROUPS, 1))
    drawn = drawn + (1 - between) ** 0.5 * chance.standard_normal((DRAWN_GROUPS, size))
    return np.exp(np.interp(drawn, scores, logs)).clip(max=longest).round().astype(int)
