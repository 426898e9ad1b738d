"""The model's own processor, from transformers: an image's tokens, and its pixels as the tower wants them."""

import copy
import dataclasses
import functools
import inspect
import json
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fnqlora import checksums
from fnqlora.data.images import decoding
from fnqlora.data.images.pictures import Picture
from fnqlora.data.rows import IMAGE_MARK, BadColumn, BadRow
from fnqlora.data.spans import Rendered
from fnqlora.errors import UserError, first_line
from fnqlora.models.vision.image import Image

FILES = ("processor_config.json", "preprocessor_config.json")
_SIZES = 4096  # whose extents are remembered
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_NOT_SETTINGS = (
    "return_tensors",
    "data_format",
    "input_data_format",
    "device",
    "return_row_col_info",
    "image_seq_length",
)


class Extent(NamedTuple):
    """What the processor makes of an image of some size."""

    token: int
    tokens: int
    grid: tuple[int, ...]
    values: int  # of its pixels, for the tower
    text: str  # that stands for it in a prompt


@dataclasses.dataclass(frozen=True, eq=False)
class Processed(Image):
    picture: Picture
    digest: str  # of its file
    extent: Extent


class Processor:
    """That of the folder which the tokenizer is from. It is loaded when the first image comes."""

    def __init__(self, tokenizer: Any, keywords: Mapping[str, Any]) -> None:
        self._tokenizer, self._keywords = tokenizer, dict(keywords)
        self._folder = Path(name) if (name := getattr(tokenizer, "name_or_path", "")) else None
        self._files = [self._folder / file for file in FILES if self._folder and (self._folder / file).is_file()]
        self.settings = checksums.of_json([list(map(checksums.of_file, self._files)), sorted(self._keywords.items())])
        self._extents: dict[tuple[int, int], Extent] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Processor, (self._tokenizer, self._keywords)

    @property
    def exists(self) -> bool:
        return bool(self._files)

    def measure(self, picture: Picture) -> Processed:
        """It is decoded whole, so that any damage shows now."""
        if not self.exists:
            raise BadColumn(
                "the row has an image, and the model cannot see: its tokenizer has no processor beside it. Pass a "
                "model that sees, such as HuggingFaceTB/SmolVLM-256M-Instruct, or name the image's column in `ignore`."
            )
        pixels = decoding.decode(content := picture.read(), picture.name)
        if (extent := self._extents.get(pixels.size)) is None:
            extent = self._extent(self._process(pixels, picture.name))
            self._extents |= {pixels.size: extent} if len(self._extents) < _SIZES else {}
        return self.processed(picture, checksums.of_bytes([content]), extent)

    def extent_of(self, size: tuple[int, int]) -> Extent:
        import PIL.Image

        return self._extent(self._process(PIL.Image.new("RGB", size), "an image"))

    def processed(self, picture: Picture, digest: str, extent: Extent) -> Processed:
        key, read = checksums.of_json([digest, self.settings]), functools.partial(self._inputs, picture, digest)
        return Processed(key, *extent[:3], read, picture, digest, extent)

    def expand(self, rendered: Rendered, images: Sequence[Processed], may_end_early: bool = False) -> Rendered:
        """With each image's tokens in its place, none of which is a target."""
        mark = self._stock.image_token if self._stock.image_token in rendered.text else IMAGE_MARK
        found = list(re.finditer(re.escape(mark), rendered.text))
        if len(found) > len(images) or (len(found) < len(images) and not may_end_early):
            raise BadRow(
                f"the chat template's text has {len(found):,} of {mark}, where the row's images need {len(images):,}. "
                "Keep images to the user's turns, and that token out of the text."
            )
        text, spans = rendered.text, rendered.spans
        for match, image in reversed(list(zip(found, images, strict=False))):
            (start, end), growth = match.span(), len(image.extent.text) - len(mark)
            text = text[:start] + image.extent.text + text[end:]
            before = [(a, min(b, start)) for a, b in spans if a < start]
            spans = before + [(max(a, end) + growth, b + growth) for a, b in spans if b > end]
        return rendered._replace(text=text, spans=spans)

    def _inputs(self, picture: Picture, digest: str) -> dict[str, Any]:
        import torch

        try:
            if checksums.of_bytes([content := picture.read()]) != digest:
                raise BadRow(f"{picture.name} is another now.")
            output = self._process(decoding.decode(content, picture.name), picture.name)
        except BadRow as fault:
            raise UserError(f"The data has changed since it was read: {fault} Put it back as it was.") from None
        return {name: x for name, x in output.items() if name not in _BY_TOKEN and isinstance(x, torch.Tensor)}

    def _process(self, pixels: Any, name: str) -> Mapping[str, Any]:
        with self._lock:
            stock, options = self._stock, {"add_special_tokens": False, "return_tensors": "pt"}
            try:
                return stock(text=[stock.image_token], images=[[pixels]], images_kwargs=dict(self._keywords), **options)
            except Exception as error:  # Each family has its own limits, such as on an image's proportions.
                cause, size = " ".join(str(error).split()), " by ".join(map(str, pixels.size))
                if any(keyword in cause for keyword in self._keywords):
                    raise UserError(f"The processor refuses `processor_kwargs`: {cause:.400}") from None
                cure = self._cure("Crop or scale it")
                raise BadRow(f"the processor refuses {name}, of {size} pixels ({cause:.300}). {cure}.") from None

    def _extent(self, output: Mapping[str, Any]) -> Extent:
        ids, tokenizer = output["input_ids"][0].tolist(), self._stock.tokenizer
        token = getattr(tokenizer, "image_token_id", None) or self._stock.image_token_id
        grid = tuple(output["image_grid_thw"][0].tolist()) if "image_grid_thw" in output else ()
        text = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        if token not in ids:
            raise BadRow("the processor makes no token of an image. Scale it up, or check `processor_kwargs`.")
        return Extent(token, ids.count(token), grid, output["pixel_values"].numel(), text)

    @functools.cached_property
    def _stock(self) -> Any:
        """Without its parts for video and sound, which need other libraries."""
        # At the top level, transformers 5.17 hides it unless torchvision is installed.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        from fnqlora import compat

        try:
            stored = [json.loads(file.read_bytes()) for file in self._files]
            named = (each.get("processor_class") for each in (*stored, self._tokenizer.init_kwargs))
            kind = compat.processor_class(next(filter(None, named), None), self._folder)
            for_images = AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)
            self._check_keywords(for_images)
            for_images = type(for_images).from_pretrained(self._folder, **self._keywords)
            parts = dict.fromkeys(kind.get_attributes())
            parts |= {"image_processor": for_images, "tokenizer": copy.deepcopy(self._tokenizer)}
            own = stored[0] if self._files[0].name == FILES[0] else {}
            accepted = inspect.signature(kind.__init__).parameters
            settings = {name: value for name, value in own.items() if name in accepted}
            lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
            return lenient(**settings | parts)
        except UserError:
            raise
        except Exception as error:  # transformers' code, on files of any age
            cure = self._cure("Upgrade transformers, or install torchvision")
            raise UserError(
                f"The processor in {self._folder} cannot be loaded ({first_line(error)}). {cure}."
            ) from error

    def _cure(self, usual: str) -> str:
        return f"{usual}, or check `processor_kwargs`" if self._keywords else usual

    def _check_keywords(self, for_images: Any) -> None:
        known = sorted(for_images.valid_kwargs.__annotations__.keys() - set(_NOT_SETTINGS))
        if unknown := self._keywords.keys() - set(known):
            raise UserError(
                f"`processor_kwargs` has {min(unknown)!r}. This model's processor takes: {', '.join(known)}."
            )


def check_placeholders(ids: np.ndarray, images: Sequence[Image]) -> None:
    found, needed = np.count_nonzero(ids == images[0].token), sum(image.tokens for image in images)
    if found != needed:
        raise BadRow(
            f"the row has {found:,} image tokens, and its images need {needed:,}. Keep that token out of its text, or "
            "tokenise it with this model's processor and the same `processor_kwargs`."
        )
