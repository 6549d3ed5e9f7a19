"""A model's processor decides how an image is resized, and which tokens stand for it in a prompt.

The user's options are written into the processor's files, from which every role loads it.
"""

import copy
import functools
import inspect
import json
import shutil
import tempfile
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from asyncrl.config.load import suggest
from asyncrl.errors import ConfigError

IMAGE_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (IMAGE_CONFIG, PROCESSOR_CONFIG, "video_preprocessor_config.json")
PROCESSOR_TEMPLATE = "chat_template.json"
# The parity check has no images, so these are the models that tests compare with transformers.
# Others may need more, as Gemma 3 does, where an image's tokens attend to each other both ways.
TAKE_IMAGES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "idefics3")
EDGE_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # in Qwen's `size`
# The model's weights or its code fix these.
NOT_OPTIONS = {
    *("patch_size", "temporal_patch_size", "merge_size", "image_seq_length", "return_tensors"),
    *("return_row_col_info", "data_format", "input_data_format", "device", "disable_grouping"),
}
LONGEST_TILED_EDGE = 4096  # SmolVLM's processor scales an image down to this at the most.


def processor_template(folder: Path) -> str | None:
    """Return the chat template that a folder keeps for its processor, if it has a separate one."""
    has_processor = any((folder / name).exists() for name in PROCESSOR_FILES)
    if not has_processor or not (folder / PROCESSOR_TEMPLATE).exists():
        return None
    return json.loads((folder / PROCESSOR_TEMPLATE).read_bytes())["chat_template"]


def copy_processor(source: Path, folder: Path) -> None:
    for name in PROCESSOR_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def apply_image_args(folder: Path, hf_config: Any, args: Mapping[str, Any]) -> None:
    """Write `data.image_args` into the processor's files in this folder."""
    if not args:
        return
    whole = _read(folder / PROCESSOR_CONFIG)
    images = _with_edges(whole.get("image_processor") or _read(folder / IMAGE_CONFIG))
    for key, value in _with_edges(dict(args)).items():
        own = images.get(key)
        is_part = isinstance(value, dict) and isinstance(own, dict) and value.keys() <= own.keys()
        images[key] = own | value if is_part else value
    if "max_image_size" in args:
        whole["image_seq_len"] = _tokens_in_a_tile(images["max_image_size"], hf_config)
    if "image_processor" in whole:
        whole["image_processor"] = images
    (folder / IMAGE_CONFIG).write_text(json.dumps(images, indent=2))
    if whole:
        (folder / PROCESSOR_CONFIG).write_text(json.dumps(whole, indent=2))


def load_processor(folder: Path, hf_config: Any, tokenizer: Any) -> Any:
    """Load transformers' processor without its part for video, which would need torchvision."""
    from transformers import PROCESSOR_MAPPING, AutoImageProcessor

    kind = PROCESSOR_MAPPING[type(hf_config)]
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    accepted = inspect.signature(kind).parameters
    options = {key: x for key, x in _read(folder / PROCESSOR_CONFIG).items() if key in accepted}
    options |= dict.fromkeys(kind.get_attributes())
    options["image_processor"] = AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
    options["tokenizer"] = copy.deepcopy(tokenizer)  # A processor may add tokens to it.
    return lenient(**options)


class ImageLayouts:
    """This class gives the text that stands for an image, which depends only on the image's size.

    It needs Pillow and the processor only once it is asked about an image.
    """

    def __init__(
        self, folder: Path, hf_config: Any, tokenizer: Any, token: int, args: Mapping[str, Any]
    ) -> None:
        self.token = token  # The vision tower's output replaces each of these ids.
        self.placeholder: str = tokenizer.convert_ids_to_tokens(token) or f"<token {token}>"
        self._folder, self._hf_config, self._tokenizer = folder, hf_config, tokenizer
        self._args = args
        self._known: dict[Hashable, str] = {}

    @property
    def mark(self) -> str:
        """The chat template writes this once for each image."""
        return self._processor.image_token

    def text_for(self, width: int, height: int) -> str:
        """Return what replaces an image's mark, or raise what the processor raises for its size."""
        import PIL.Image

        images, cut = self._processor.image_processor, (width, height)
        if _predicts_cut(images):
            cut = images.get_number_of_image_patches(height, width, {})
        if cut not in self._known:
            made = self._processor(
                images=[PIL.Image.new("RGB", (width, height))],
                text=[self.mark],
                return_text_replacement_offsets=True,
            )
            self._known[cut] = made["text_replacement_offsets"][0][0]["replacement"]
        return self._known[cut]

    def check(self) -> None:
        """Raise `ConfigError` unless Pillow is installed and the processor works as it is set."""
        if self._known:
            return
        if self._hf_config.model_type not in TAKE_IMAGES:
            raise ConfigError(
                f"model.path: a {self._hf_config.model_type} model can be trained on text only. "
                f"Images work with {', '.join(TAKE_IMAGES)}."
            )
        try:
            import PIL.Image  # noqa: F401
        except ImportError:
            raise ConfigError(
                "Images need Pillow. Install it with: pip install 'asyncrl[images]'"
            ) from None
        try:
            self.text_for(224, 224)
        except ConfigError:
            raise
        except Exception as error:
            setting = "data.image_args" if self._args else "model.path"
            reason = " ".join(str(error).split())
            raise ConfigError(f"{setting}: the model's image processor fails: {reason}") from None

    @functools.cached_property
    def _processor(self) -> Any:
        if not any((self._folder / name).exists() for name in (IMAGE_CONFIG, PROCESSOR_CONFIG)):
            raise ConfigError(
                f"model.path: {self._folder} has no {IMAGE_CONFIG}, which images need. Copy the "
                "processor's files there from the model that this one was made from."
            )
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            copy_processor(self._folder, folder)
            self._hf_config.save_pretrained(folder)
            if self._args:
                plain = load_processor(folder, self._hf_config, self._tokenizer)
                _check_names(self._args, plain.image_processor)
                apply_image_args(folder, self._hf_config, self._args)
            return load_processor(folder, self._hf_config, self._tokenizer)


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _predicts_cut(images: Any) -> bool:
    """Say whether the processor's own count of patches is exact, without any pixels."""
    if type(images).__name__ == "Idefics3ImageProcessorPil" and images.do_resize:
        edge, tile = images.size["longest_edge"], images.max_image_size["longest_edge"]
        return not images.do_image_splitting or (edge % tile == 0 and edge <= LONGEST_TILED_EDGE)
    return type(images).__name__ == "Qwen2VLImageProcessorPil" and images.do_resize


def _check_names(args: Mapping[str, Any], image_processor: Any) -> None:
    known = set(image_processor.valid_kwargs.__annotations__) - NOT_OPTIONS
    for key, value in args.items():
        if key not in known:
            raise ConfigError(
                f"data.image_args: the model's image processor has no option {key}."
                f"{suggest(key, known)} Its options are {', '.join(sorted(known))}."
            )
        if value is None:
            raise ConfigError(f"data.image_args: {key} has no value.")
        if key.startswith("do_") and not isinstance(value, bool):
            raise ConfigError(f"data.image_args: {key} must be true or false.")
        if key in EDGE_NAMES and not (type(value) is int and value > 0):
            raise ConfigError(f"data.image_args: {key} must be a whole number above 0.")


def _with_edges(options: dict[str, Any]) -> dict[str, Any]:
    """Spell Qwen's limits on pixels as `size`, so that no second spelling can overrule them."""
    edges = {edge: options[key] for key, edge in EDGE_NAMES.items() if options.get(key)}
    if not edges:
        return options
    size = {key: x for key, x in (options.get("size") or {}).items() if key not in EDGE_NAMES}
    return {key: x for key, x in options.items() if key not in EDGE_NAMES} | {"size": size | edges}


def _tokens_in_a_tile(size: Any, hf_config: Any) -> int:
    """SmolVLM's processor does not derive this count from the size of its tiles."""
    step = hf_config.vision_config.patch_size * hf_config.scale_factor
    edge = size.get("longest_edge") if isinstance(size, dict) else None
    if type(edge) is not int or edge <= 0 or edge % step:
        raise ConfigError(
            f"data.image_args: max_image_size must be {{longest_edge: N}}, with a multiple of "
            f"{step} as N."
        )
    return (edge // step) ** 2
