"""Rows with images become prompts whose ids are those of transformers' own processor."""

import base64
import io
import json
import sys
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from asyncrl import load_config
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.images import image_layouts_of
from asyncrl.launch.preflight.prompts import prepare_task
from asyncrl.launch.preflight.sections import check_rewards
from asyncrl.models.images import ImageReader, image_path, shorten_placeholders
from asyncrl.models.processor import load_processor
from asyncrl.models.source import open_source, save_model_files
from asyncrl.records.samples import read_groups, write_samples
from asyncrl.tasks.data.columns import CURRENT_RULES
from asyncrl.tasks.data.image_files import (
    MAX_IMAGE_BYTES,
    ORIENTATION,
    BadImage,
    as_plain_image,
)
from asyncrl.tasks.data.table import PromptTable, save_table
from asyncrl.trajectory import Group, Trajectory
from tests.support.images import data_url, draw, make_vision_model
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow
WIDE, TALL = draw(0, 24, 16), draw(1, 16, 40)
MARKED = "w1 <image> w2 <image>"
RED, WHITE = (200, 0, 0), (255, 255, 255)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    made = {name: make_vision_model(folder / name, name) for name in ("qwen3_vl", "smolvlm")}
    return made | {"text": make_model(folder / "text")}


@pytest.fixture
def load(models, tmp_path):
    """Take rows through preflight, and lay them out as a run does."""
    (tmp_path / "wide.png").write_bytes(WIDE)
    (tmp_path / "tall one.png").write_bytes(TALL)

    def load(rows, *settings, model="qwen3_vl", file="data.jsonl"):
        rows, path = [{"answer": "1"} | row for row in rows], tmp_path / file
        if file.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif rows:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        given = [f"model.path={models[model]}", f"data.train={path}", "rollout.max_new_tokens=8"]
        config = load_config(None, [*given, *settings])
        source = open_source(config.model)
        task = prepare_task(config, source, CURRENT_RULES, check_rewards(config))
        data, images, files = task.train[0], tmp_path / "images", tmp_path / "files"
        save_table(tmp_path / "table", data.info, data.spool, data.index)
        if data.images:
            data.images.save(images)
        save_model_files(source, files, config.data.image_args)
        table = PromptTable(tmp_path / "table", None, 999)
        prompts = [table[place] for place in range(len(table))]
        return SimpleNamespace(
            prompts=prompts, task=task, source=source, config=config, images=images, files=files
        )

    return load


def user(*content):
    parts = [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]
    return [{"role": "user", "content": parts}]


def opened(content):
    return PIL.Image.open(io.BytesIO(content))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def their_output(processor, template, content, images):
    text = processor.apply_chat_template(
        user(*content), chat_template=template, add_generation_prompt=True
    )
    return processor(text=[text], images=list(map(opened, images)) or None, return_tensors="pt")


BARE, CHAT = {"type": "image"}, [{"role": "user", "content": MARKED}]
LAYOUTS = {
    "verl, bytes": {"prompt": CHAT, "images": [{"bytes": x, "path": None} for x in (WIDE, TALL)]},
    "verl, image": {"prompt": CHAT, "images": [{"image": "wide.png"}, {"image": data_url(TALL)}]},
    "EasyR1, paths": {"problem": MARKED, "images": ["wide.png", "tall one.png"]},
    "EasyR1, bytes": {"problem": MARKED, "images": [WIDE, TALL]},
    "base64": {"question": MARKED, "Images": [base64.b64encode(x).decode() for x in (WIDE, TALL)]},
    "lists by key": {"problem": MARKED, "images": {"bytes": [WIDE, TALL], "path": ["a", "b"]}},
    "a list as text": {"problem": MARKED, "images": "['wide.png', 'tall one.png']"},
    "bare parts": {"prompt": user("w1 ", BARE, " w2 ", BARE), "images": [WIDE, TALL]},
    "own and bare parts": {
        "messages": user("w1 ", BARE | {"path": "wide.png"}, " w2 ", BARE),
        "image": {"bytes": TALL, "path": "gone.png"},
    },
    "OpenAI": {
        "messages": user(
            "w1 ",
            {"type": "image_url", "image_url": {"url": data_url(WIDE), "detail": "auto"}},
            " w2 ",
            {"type": "image_url", "image_url": {"url": "file:tall%20one.png"}},
        )
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_prompt_and_no_bytes_travel(load, layout):
    plain = load([{"prompt": MARKED, "images": ["wide.png", "tall one.png"]}]).prompts[0]
    loaded = load([LAYOUTS[layout]], file="data.parquet")
    prompt = loaded.prompts[0]
    assert (prompt.tokens, prompt.images) == (plain.tokens, plain.images)
    assert [image_path(loaded.images, x.key).read_bytes() for x in prompt.images] == [WIDE, TALL]
    assert "iVBOR" not in prompt.reference and len(prompt.reference) < 900


def test_the_image_feature_of_datasets_without_marks_opens_the_question(load, tmp_path):
    import datasets

    rows = {"question": ["w1", "w2"], "answer": ["1", "2"], "image": [opened(WIDE), None]}
    features = {"question": datasets.Value("string"), "answer": datasets.Value("string")}
    table = datasets.Dataset.from_dict(rows, datasets.Features(features, image=datasets.Image()))
    table.save_to_disk(tmp_path / "saved")
    loaded = load([], file="saved")
    first, second = (loaded.source.tokenizer.decode(x.tokens) for x in loaded.prompts)
    assert first == f"<user> <|vision_start|> {'<|image_pad|> ' * 6}<|vision_end|> w1 <pad> <bot>"
    assert second == "<user> w2 <pad> <bot>" and loaded.prompts[1].images == ()
    assert loaded.task.has_images


@pytest.mark.parametrize(
    ("model", "args", "tokens"),
    [
        ("qwen3_vl", "{}", [6, 10]),
        ("qwen3_vl", "{max_pixels: 256}", [2, 3]),
        ("qwen3_vl", "{size: {shortest_edge: 1024}}", [20, 21]),
        ("smolvlm", "{}", [20, 12]),
        ("smolvlm", "{do_image_splitting: false}", [4, 4]),
        ("smolvlm", "{do_image_splitting: false, max_image_size: {longest_edge: 8}}", [1, 1]),
    ],
)
def test_ids_and_pixels_are_those_of_the_processor_in_the_runs_files(load, model, args, tokens):
    from transformers import AutoProcessor

    rows = [{"prompt": "w3"}, {"prompt": MARKED, "images": ["wide.png", "tall one.png"]}]
    loaded = load(rows, f"data.image_args={args}", model=model)
    source, (text, pictured) = loaded.source, loaded.prompts
    if model == "smolvlm":
        processor = AutoProcessor.from_pretrained(loaded.files)
    else:  # whose AutoProcessor needs torchvision
        processor = load_processor(loaded.files, source.hf_config, source.tokenizer)
    template = source.tokenizer.chat_template
    theirs = their_output(processor, template, ["w1 ", BARE, " w2 ", BARE], [WIDE, TALL])
    assert pictured.tokens.tolist() == theirs["input_ids"][0].tolist()
    plain = their_output(processor, template, ["w3"], [])
    assert text.tokens.tolist() == plain["input_ids"][0].tolist()
    assert [image.tokens for image in pictured.images] == tokens
    reader = ImageReader(loaded.files, loaded.images)
    ours = [reader.tensors_of(x.key)["pixel_values"].flatten() for x in pictured.images]
    assert np.array_equal(np.concatenate(ours), theirs["pixel_values"].flatten())
    exported = loaded.files / "for_export" / "preprocessor_config.json"
    assert exported.read_bytes() == (source.folder / "preprocessor_config.json").read_bytes()


@pytest.mark.parametrize(
    ("model", "args"),
    [("qwen3_vl", "{}"), ("smolvlm", "{}"), ("smolvlm", "{size: {longest_edge: 40}}")],
)
def test_sizes_share_a_count_only_if_the_processor_cuts_them_alike(load, model, args):
    loaded = load([{"prompt": "w1"}], f"data.image_args={args}", model=model)
    source = loaded.source
    layouts = image_layouts_of(loaded.config, source)
    processor = load_processor(loaded.files, source.hf_config, source.tokenizer)
    for size in [(1, 1), (3, 50), *np.random.default_rng(0).integers(2, 90, (60, 2)).tolist()]:
        theirs = processor(text=[layouts.mark], images=[PIL.Image.new("RGB", size)])["input_ids"]
        assert source.tokenizer.encode(layouts.text_for(*size)) == list(theirs[0]), size


def test_a_template_may_place_the_image_and_a_source_may_name_its_column(load, tmp_path):
    row = {"prompt": "w1", "extra": {"figure": "wide.png"}}
    source = f"data.train={{path: {tmp_path / 'data.jsonl'}, image_key: extra.figure}}"
    template = "{{ content }} w5 {{ '<image>' if extra is defined }}"
    loaded = load([{"prompt": "w2"}, row], source, f"data.prompt_template={template}")
    seen = loaded.source.tokenizer.decode(loaded.prompts[1].tokens)
    assert seen.startswith("<user> w1 w5 <|vision_start|>")


def picture(content, prompt="<image>"):
    return {"prompt": prompt, "images": [data_url(content)]}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "w1", "images": ["gone.png"]}, "image 1 is missing: there is no file .*gone"),
        ({"prompt": "w1", "images": ["https://example.invalid/a.png"]}, "downloads no images"),
        ({"prompt": "w1", "images": ["wide.png", "data.jsonl"]}, "image 2, data.jsonl, is damaged"),
        (picture(WIDE[:200]), "image 1 is damaged"),
        (picture(saved(PIL.Image.new("1", (9000, 8000)))), "over 64,000,000 pixels"),
        (picture(draw(0, 900, 2)), "900 by 2 pixels, which the model's processor refuses"),
        ({"prompt": "w1", "images": [7]}, "must be bytes, base64, a path"),
        ({"prompt": "w1", "images": [{"file": "wide.png"}]}, "must be bytes, base64, a path"),
        ({"prompt": "w1", "images": [{"image": "wide.png", "max_pixels": 9}]}, "data.image_args"),
        (picture(WIDE, MARKED), "2 <image> marks, and its row has 1 images"),
        ({"prompt": "<image> w1", "images": []}, "the row has no image"),
        ({"prompt": user(BARE, "w1")}, "1 <image> marks or image parts .* has 0 images"),
        ({"prompt": user(BARE | {"image": "wide.png"}, "<image>")}, "1 <image> marks"),
        (picture(WIDE, "<image> <|image_pad|>"), r"spells <\|image_pad\|>"),
        ({"prompt": "w1 <|image_pad|>"}, "stands for an image"),
        ({"prompt": "w1", "image": "wide.png", "images": ["wide.png"]}, "ignore_columns"),
        ({"prompt": "w1", "videos": ["a.mp4"]}, "no video or audio"),
        ({"prompt": user({"type": "input_audio"})}, "input_audio.*text and images alone"),
    ],
)
def test_a_bad_row_is_named(load, row, problem):
    with pytest.raises(ConfigError, match=f"data.jsonl, line 2.*{problem}"):
        load([{"prompt": "w1"}, row])


@pytest.mark.parametrize(
    ("model", "setting", "problem"),
    [
        ("text", "run.seed=0", "line 1: the column images .* no vision tower"),
        ("text", "data.image_args={max_pixels: 9}", "no vision tower"),
        ("qwen3_vl", "data.image_key=figures", "the column images .* data.image_key names another"),
        ("qwen3_vl", "data.image_args={max_pixel: 9}", "no option max_pixel.*max_pixels"),
        ("qwen3_vl", "data.image_args={patch_size: 8}", "no option patch_size"),
        ("qwen3_vl", "data.image_args={max_pixels: many}", "whole number"),
        ("qwen3_vl", "data.image_args={size: {width: 9}}", "data.image_args: .* fails"),
        ("qwen3_vl", "data.chat_template={{ messages[0].content }}", "only 0 times"),
        ("smolvlm", "data.image_args={max_image_size: {longest_edge: 12}}", "multiple of 8"),
    ],
)
def test_settings_that_would_lose_an_image_are_refused(load, model, setting, problem):
    with pytest.raises(ConfigError, match=problem):
        load([picture(WIDE, "w1")], setting, model=model)


def test_images_that_were_not_found_do_not_pass_unnoticed(load):
    rows = [{"prompt": "<image> w1", "figure": "wide.png"}]
    assert "data.image_key names the column" in load(rows).task.warnings[-1]
    with pytest.raises(ConfigError, match=r"no row of .* has figures"):
        load(rows, "data.image_key=figures")


def test_an_empty_file_and_a_column_of_another_meaning_are_named(load):
    with pytest.raises(ConfigError, match="row 0: image 1 has no bytes"):
        load([{"prompt": "w1", "image": {"bytes": b"", "path": None}}], file="data.parquet")
    with pytest.raises(ConfigError, match=r"data.ignore_columns=\[image\]"):
        load([{"prompt": "w1", "image": "python:3.11"}])


def test_only_images_need_pillow(load, monkeypatch):
    for name in ("PIL", "PIL.Image"):
        monkeypatch.setitem(sys.modules, name, None)
    assert not load([{"prompt": "w1", "images": []}]).task.has_images
    with pytest.raises(ConfigError, match=r"asyncrl\[images\]"):
        load([picture(WIDE)])


@pytest.mark.parametrize("model", ["text", "qwen3_vl"])
def test_an_ignored_column_stays_in_its_row_and_out_of_the_fingerprint(load, model):
    ignored = load([picture(WIDE, "w1")], "data.ignore_columns=[images]", model=model)
    assert json.loads(ignored.prompts[0].reference)["row"]["images"] == [data_url(WIDE)]
    plain = load([{"prompt": "w1"}], model="text")
    assert ignored.task.train[0].fingerprint == plain.task.train[0].fingerprint
    assert not ignored.task.has_images and not ignored.images.exists()


def test_the_fingerprint_follows_an_images_content_and_not_its_place(load, tmp_path):
    def fingerprint(image):
        return load([{"prompt": "w1", "image": image}]).task.train[0].fingerprint

    before = fingerprint("wide.png")
    assert fingerprint(data_url(WIDE)) == before
    (tmp_path / "wide.png").write_bytes(draw(5, 24, 16))
    assert fingerprint("wide.png") != before


def test_images_count_towards_the_limit_on_a_prompts_tokens(load):
    loaded = load([picture(TALL), picture(WIDE)], "data.max_prompt_tokens=12")
    assert [(x.row, x.images[0].tokens) for x in loaded.prompts] == [(1, 6)]


def test_a_start_mends_a_stored_image_and_samples_name_it(load, tmp_path):
    loaded = load([picture(WIDE)])
    prompt = loaded.prompts[0]
    stored = image_path(loaded.images, prompt.images[0].key)
    stored.write_bytes(WIDE[:10])
    load([picture(WIDE)])
    assert stored.read_bytes() == WIDE
    file = tmp_path / "step.parquet"
    write_samples(file, 1, [Group(0, 0, 0, prompt, [Trajectory()])])
    assert pq.read_table(file)["images"].to_pylist() == [[{"file": stored.name, "tokens": 6}]]
    assert read_groups(file)[0].prompt.images == prompt.images


def halves(mode, left, right):
    image = PIL.Image.new(mode, (32, 16), right)
    image.paste(PIL.Image.new(mode, (16, 16), left))
    return image


def sideways():
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = 6
    lying = halves("RGB", RED, WHITE).transpose(PIL.Image.Transpose.ROTATE_90)
    return saved(lying, "JPEG", exif=exif, quality=95)


def with_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, 0, 0, 0])
    return image


FILES = {
    "turned by EXIF": (sideways(), RED),
    "RGBA": (saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0))), RED),
    "RGB with a clear colour": (saved(halves("RGB", RED, (0, 0, 0)), transparency=(0, 0, 0)), RED),
    "palette": (saved(with_palette(), transparency=1), RED),
    "GIF": (saved(with_palette(), "GIF", transparency=1), RED),
    "grey": (saved(halves("L", 90, 255), "JPEG"), (90, 90, 90)),
    "16 bits": (saved(halves("I;16", 90 * 257, 65535)), (90, 90, 90)),
    "CMYK": (saved(halves("CMYK", (55, 255, 255, 0), (0, 0, 0, 0)), "JPEG", quality=95), RED),
    "WebP": (saved(halves("RGB", RED, WHITE), "WEBP", lossless=True), RED),
    "BMP": (saved(halves("RGB", RED, WHITE), "BMP"), RED),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_stored_as_a_viewer_shows_it(kind):
    content, left = FILES[kind]
    plain = as_plain_image(content)
    image = opened(plain.content)
    assert (image.mode, image.size, plain[1:]) == ("RGB", (32, 16), (32, 16))
    assert not image.getexif() and not image.has_transparency_data
    seen = [image.getpixel((2, 8)), image.getpixel((29, 8))]
    assert np.abs(np.subtract(seen, [left, WHITE])).max() <= 4


def test_animations_and_huge_files_are_refused():
    with pytest.raises(BadImage, match="several frames"):
        as_plain_image(saved(opened(WIDE), "GIF", save_all=True, append_images=[opened(draw(3))]))
    with pytest.raises(BadImage, match="over 32 MiB"):
        as_plain_image(WIDE + bytes(MAX_IMAGE_BYTES))


def test_a_shown_prompt_counts_its_placeholders():
    assert shorten_placeholders("a" + "<image>" * 64 + "<b><b>") == "a<image>[64 times]<b><b>"


def test_score_takes_chats_with_image_parts(cli, tmp_path):
    row = {"messages": user(BARE | {"image": "a.png"}, "w1"), "answer": "4", "response": "4"}
    (tmp_path / "responses.jsonl").write_text(json.dumps(row))
    code, output, errors = cli("score", "responses.jsonl", "reward.fn=exact")
    assert code == 0 and "1" in output, errors
