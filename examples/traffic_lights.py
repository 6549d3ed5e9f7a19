"""Draw traffic lights for examples/traffic_lights.yaml, and score what a driver says to them.

    python examples/traffic_lights.py            # writes the data to data/traffic_lights/
    asyncrl train examples/traffic_lights.yaml

Every row has the same text, so only its image tells the answer.
"""

import json
import random
import re
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "<image>You drive up to this light. Do you stop, wait or go? Answer with one word."
LAMPS = {"stop": (230, 30, 30), "wait": (250, 190, 20), "go": (30, 200, 60)}  # from top to bottom
ROWS = {"train": 600, "test": 60}


def compute_score(solution_str: str, ground_truth: str) -> float:
    """Give 1 if the response names the right action and neither of the others."""
    return float(set(re.findall(r"[a-z]+", solution_str.lower())) & set(LAMPS) == {ground_truth})


def draw(action: str, chance: random.Random) -> Image.Image:
    """Draw a light of any size, in any place, on a pale background of any colour."""
    image = Image.new("RGB", (256, 256), tuple(chance.randint(170, 255) for _ in "RGB"))
    pen, size = ImageDraw.Draw(image), chance.randint(45, 75)
    left, top = chance.randint(5, 250 - size), chance.randint(5, 250 - 3 * size)
    pen.rounded_rectangle((left, top, left + size, top + 3 * size), size // 5, fill=(25, 25, 25))
    for place, (name, colour) in enumerate(LAMPS.items()):
        centre = (left + size / 2, top + (place + 0.5) * size)
        pen.circle(centre, 0.38 * size, fill=colour if name == action else (70, 70, 70))
    return image


def write_data(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for split, count in ROWS.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(count):
                action, name = list(LAMPS)[number % 3], f"{split}-{number}.png"
                draw(action, chance).save(folder / name)
                print(
                    json.dumps({"problem": QUESTION, "images": [name], "answer": action}), file=file
                )


if __name__ == "__main__":
    write_data(Path(sys.argv[1] if len(sys.argv) > 1 else "data/traffic_lights"))
