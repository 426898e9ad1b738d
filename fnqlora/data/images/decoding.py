"""From an image's bytes to the pixels that a viewer shows, through Pillow."""

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fnqlora.data.rows import BadRow
from fnqlora.errors import UserError, first_line

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Some others, such as EPS, run programs.
_ORIENTATION, _PHOTOMETRIC = 0x112, 0x106  # tags. Under the second, 0 says that zero is white.
# Pillow's exif_transpose writes the other tags again, and fails on any that is mistyped.
_TURNS = dict(enumerate(("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270"), 2))
_TURNS |= {7: "TRANSVERSE", 8: "ROTATE_90"}
_THUMBNAIL = 192  # pixels a side


def is_decoded(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def decode(content: bytes, name: str) -> Any:
    """In RGB. Of an animation, the first frame."""
    if importlib.util.find_spec("PIL") is None:
        raise UserError('Images need Pillow. In the clone of fnqlora, run: pip install -e ".[vision]"')
    from PIL import Image

    with _refusing(name):
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
            raise BadRow(f"{name} has {pages:,} pages, of which only one would be seen. Save each as an image.")
        return _as_shown(image, name)


def encoded(image: Any, name: str) -> bytes:
    """Of Pillow's object, without loss."""
    with _refusing(name):
        _as_shown(image, name).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def thumbnail(content: bytes, name: str) -> bytes:
    """A JPEG, with none of the original's metadata."""
    image = decode(content, name)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # of a size that is refused here, or of broken metadata
            yield
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"{name} is damaged, or of an unknown kind. Save it as PNG, JPEG, WebP or TIFF.") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own ways.
        raise BadRow(f"{name} is damaged ({first_line(error)}). Save or copy it again.") from None


def _too_large(name: str) -> BadRow:
    return BadRow(f"{name} is over the limit of {MAX_PIXELS // 10**6} million pixels. Scale it down.")


def _as_shown(image: Any, name: str) -> Any:
    from PIL import Image, ImageCms

    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    image.load()
    exif: dict[int, Any] = {}
    with contextlib.suppress(Exception):  # A viewer does without metadata that is broken.
        exif = {tag: image.getexif().get(tag) for tag in (_ORIENTATION, _PHOTOMETRIC)}
    if image.mode.startswith(("I", "F")):
        grey = _in_8_bits(np.asarray(image), image.info.get("transparency"))
        image = Image.fromarray(255 - grey if exif.get(_PHOTOMETRIC) == 0 else grey)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # A viewer does without one that is broken.
            image = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    shown = image.convert("RGB")
    shown.info = {}
    turn = _TURNS.get(exif.get(_ORIENTATION, 1))
    return shown.transpose(Image.Transpose[turn]) if turn else shown


def _in_8_bits(grey: np.ndarray, transparent: Any) -> np.ndarray:
    """Pillow would clip them. White is 65,535, or in floating point 1, unless the values go beyond that."""
    values = np.nan_to_num(grey.astype(np.float32))
    white = max(1 if grey.dtype.kind == "f" else 65_535, float(values.max()))
    values = (values.clip(0) * (255 / white)).round().astype(np.uint8)
    return values if transparent is None else np.where(grey == transparent, np.uint8(255), values)
