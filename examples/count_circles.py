"""Draw the images for examples/count_circles.yaml, and score the model's count.

    python examples/count_circles.py            # writes the data to data/count_circles/
    asyncrl train examples/count_circles.yaml

Every row has the same text, and each of the five counts is equally common. So a model that ignores
the image is right only one time in five.
"""

import json
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "<image>How many circles are there? Answer with a number."
ROWS = {"train": 600, "test": 100}


def compute_score(solution_str: str, ground_truth: str) -> float:
    """Give 1 if the right count is the only number in the response."""
    return float(re.findall(r"\d+", solution_str) == [ground_truth])


def draw(count: int, chance: random.Random) -> Image.Image:
    """Scatter circles of one colour and several sizes over a grid of three by three."""
    image, colour = Image.new("RGB", (256, 256), "white"), [chance.randint(0, 200) for _ in "RGB"]
    for cell in chance.sample(range(9), count):
        centre = [43 + 85 * place + chance.randint(-8, 8) for place in divmod(cell, 3)]
        ImageDraw.Draw(image).circle(centre, chance.randint(20, 32), fill=tuple(colour))
    return image


def write_data(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for split, rows in ROWS.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for number in range(rows):
                count, name = 1 + number % 5, f"{split}-{number}.png"
                draw(count, chance).save(folder / name)
                row = {"problem": QUESTION, "images": [name], "answer": str(count)}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    write_data(Path("data/count_circles"))
