"""This module checks an image's file, and converts it to one that every reader decodes alike."""

import io
import warnings
from typing import Any, NamedTuple

import numpy as np

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
ORIENTATION = 0x0112  # This EXIF tag says how a viewer is to turn the image.
TOO_MANY_BYTES = f"is over {MAX_IMAGE_BYTES // 2**20} MiB, the limit for one image"
TOO_MANY_PIXELS = f"has over {MAX_IMAGE_PIXELS:,} pixels, the limit for one image"


class BadImage(Exception):
    """This error says what is wrong with an image, as the end of a sentence about it."""


class PlainImage(NamedTuple):
    """A plain image is an upright and opaque RGB file, in PNG or JPEG."""

    content: bytes
    width: int
    height: int


def as_plain_image(content: bytes) -> PlainImage:
    """Decode a file, and return it as a viewer shows it. A plain file keeps its bytes."""
    import PIL.Image

    if len(content) > MAX_IMAGE_BYTES:
        raise BadImage(TOO_MANY_BYTES)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of sizes that are refused here anyway.
            return _decode(PIL.Image.open(io.BytesIO(content), formats=FORMATS), content)
    except BadImage:
        raise
    except PIL.Image.DecompressionBombError:
        raise BadImage(TOO_MANY_PIXELS) from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:
        raise BadImage(f"is damaged: {error}") from None


def _decode(image: Any, content: bytes) -> PlainImage:
    import PIL.ImageOps

    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise BadImage(TOO_MANY_PIXELS)
    # A camera's JPEG, which Pillow calls MPO, may have a preview or a depth map as a second frame.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise BadImage("has several frames or pages. Save each as an image of its own")
    image.load()
    is_plain = image.mode == "RGB" and not image.has_transparency_data
    if is_plain and image.format in ("PNG", "JPEG") and image.getexif().get(ORIENTATION, 1) == 1:
        return PlainImage(content, *image.size)
    seen, file = _on_white(_in_eight_bits(PIL.ImageOps.exif_transpose(image))), io.BytesIO()
    seen.save(file, "PNG", compress_level=1)
    return PlainImage(file.getvalue(), *seen.size)


def _in_eight_bits(image: Any) -> Any:
    """Scale deep greys down. Pillow would clip them, which leaves nearly all white."""
    import PIL.Image

    if image.mode in ("I", "F"):
        raise BadImage("has 32-bit or signed values, whose range is unknown. Save it with 8 bits")
    if not image.mode.startswith("I;16"):
        return image
    return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _on_white(image: Any) -> Any:
    """Return the image in RGB, without its metadata, and with white behind what is transparent."""
    import PIL.Image

    page, colours = PIL.Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(colours, mask=colours)
    return page
