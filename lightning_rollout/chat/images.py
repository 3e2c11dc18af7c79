"""Finds the images of a chat, and turns them into a model's tokens and pixels."""

import base64
import io
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_rollout.chat.messages import parts_of
from lightning_rollout.errors import InputError
from lightning_rollout.records import NO_ENGINE, Completion, Images, Messages

File = bytes | str
MAX_PIXELS = 1 << 25
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some others are decoded by outside programs
_IMAGE_PARTS = ("image", "image_url")
_TURNED_SIDEWAYS = range(5, 9)  # of EXIF's orientations


def from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InputError(f"An image's URL must be a base64 data URL, since nothing is fetched. This is {url!r:.80}.")
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise InputError(f"An image's data URL is not base64: {error}") from error


def as_file(image: Any) -> File:
    """An image as bytes or a path, from a PIL image, bytes, a path, a data URL, or a dict of `datasets` or verl."""
    if isinstance(image, Mapping):
        image = next(filter(None, map(image.get, ("bytes", "image", "image_url", "url", "path"))), None)
        return as_file(image)
    if isinstance(image, str) and image.startswith(("data:", "http://", "https://")):
        return from_data_url(image)
    if isinstance(image, str | os.PathLike):
        return str(Path(image).expanduser().absolute())
    if hasattr(image, "getexif"):
        encoded = io.BytesIO()
        image.convert("RGBA").save(encoded, "PNG", compress_level=1, exif=image.getexif())
        return encoded.getvalue()
    if not isinstance(image, bytes):
        raise InputError(f"An image must be a PIL image, a file's bytes or a path, not {image!r:.80}.")
    return image


def images_of(row: Mapping[str, Any]) -> list[Any]:
    """What the row has in its column `images`, or else in `image`."""
    for column in ("images", "image"):
        found: Any = row.get(column)
        if found not in (None, ""):
            return found if isinstance(found, list) else [found]
    return []


def with_images(messages: Messages, images: Sequence[Any]) -> Messages:
    """Puts images where the chat has an empty image part or "<image>", or else before the first user's text."""
    filled = [message | {"content": _parts(message.get("content") or "")} for message in messages]
    places = [part for message in filled for part in message["content"] if part == {"type": "image"}]
    if not places:
        places = [{"type": "image"} for _ in images]
        first_user = next((message for message in filled if message["role"] == "user"), filled[0])
        first_user["content"] = places + first_user["content"]
    if len(places) != len(images):
        raise InputError(f"The prompt has places for {len(places)} images, and the row has {len(images)}.")
    for place, image in zip(places, images, strict=True):
        place["image"] = as_file(image)
    return filled


def without_images(messages: Messages, as_parts: bool) -> tuple[Messages, list[File]]:
    """Takes the images out of a chat, and returns both. Each content becomes a list of parts, or else text."""
    bare = []
    files = []
    for message in messages:
        parts = parts_of(message.get("content") or "")
        for place, part in enumerate(parts):
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind in _IMAGE_PARTS and as_parts:
                files.append(as_file(part))
                parts[place] = {"type": "image"}
            elif kind in _IMAGE_PARTS:
                raise InputError("The chat has an image, and the model has no processor that reads images.")
            elif kind != "text" or not isinstance(part.get("text"), str):
                raise InputError(f"A message's parts must be text or images, not {part!r:.80}.")
        bare.append(message | {"content": parts if as_parts else "".join(part["text"] for part in parts)})
    return bare, files


def load(file: File) -> Any:
    """Opens an image as RGB: upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    with _open(file) as image:
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


class Vision:
    """A model's image processor: gives the tokens that stand for each image, and the pixels for the model."""

    def __init__(self, processor: Any, config: Any) -> None:
        self.processor = processor
        self.token = str(processor.image_token)
        self.placeholder_id: int = processor.tokenizer.convert_tokens_to_ids(self.token)
        self.token_id: int = getattr(config, "image_token_id", self.placeholder_id)  # where its features go
        self._tokens_for = lru_cache(4096)(self._measure)

    def expand(self, compact_ids: Sequence[int], files: Sequence[File]) -> tuple[Sequence[int], Images | None]:
        """Replaces each placeholder with as many tokens as its image takes."""
        places = [place for place, token in enumerate(compact_ids) if token == self.placeholder_id]
        if len(places) != len(files):
            raise InputError(f"The prompt has {len(files)} images, and {self.token} stands in it {len(places)} times.")
        if not files:
            return compact_ids, None
        expanded = array("i")
        start = 0
        for place, file in zip(places, files, strict=True):
            expanded.extend(compact_ids[start:place])
            expanded.extend(self._tokens_for(_size(file)))
            start = place + 1
        expanded.extend(compact_ids[start:])
        return expanded, Images(tuple(files), compact_ids, len(compact_ids) - start)

    def arguments(self, files: Iterable[File]) -> dict[str, Tensor | int]:
        """What the model needs beside the tokens, in the form of `MicroBatch.vision`."""
        inputs = self._process([load(file) for file in files])
        shape = inputs.pop("input_ids").shape
        inputs.pop("attention_mask", None)
        return {name: self.token_id if value.shape == shape else value for name, value in inputs.items()}

    def blank(self) -> Completion:
        """A call about an empty image, which no engine sampled."""
        from PIL import Image

        # Text follows the image, so that it runs into no other and padding cannot repeat its token.
        prompt_ids, images = self.expand([self.placeholder_id, 0], [as_file(Image.new("RGB", (224, 56)))])
        return Completion(prompt_ids, [0], [0.0], "length", 0, engine=NO_ENGINE, images=images)

    def _measure(self, size: tuple[int, int]) -> list[int]:
        from PIL import Image

        return list(self._process([Image.new("RGB", size)])["input_ids"][0].tolist())

    def _process(self, images: list[Any]) -> dict[str, Tensor]:
        text = [self.token * len(images)]
        return dict(self.processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt"))


def _parts(content: Any) -> list[dict[str, Any]]:
    if not isinstance(content, str):
        return [{key: value for key, value in part.items() if value is not None} for part in content]
    parts: list[dict[str, Any]] = []
    for text in content.split("<image>"):
        if text:
            parts.append({"type": "text", "text": text})
        parts.append({"type": "image"})
    return parts[:-1]


def _size(file: File) -> tuple[int, int]:
    with _open(file) as image:
        size = image.size[::-1] if image.getexif().get(0x0112) in _TURNED_SIDEWAYS else image.size
        # Decode it now, at a small size if the format allows. Damage that only the engine found would end the run.
        image.draft(None, (1, 1))
        image.load()
        return size


@contextmanager
def _open(file: File) -> Iterator[Any]:
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS)
    except (OSError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or f"it is none of {', '.join(_FORMATS)}, or far too large"
        raise InputError(f"{_name(file)} could not be read: {reason}.") from error
    with image:
        if image.width * image.height > MAX_PIXELS:
            size = f"{image.width} x {image.height}"
            raise InputError(f"{_name(file)} has {size} pixels, and the limit is {MAX_PIXELS:,}.")
        try:
            yield image
        except OSError as error:
            raise InputError(f"{_name(file)} is damaged: {error}") from error


def _name(file: File) -> str:
    return f"The image {file}" if isinstance(file, str) else "An image"
