"""A model's tokenizer and image processor: text and pictures to token ids, for the renderer."""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_rollout.chat.images import Vision, images_of
from lightning_rollout.errors import InputError
from lightning_rollout.records import Images

_TEXTS_PER_CALL = 4096
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
# A Unicode noncharacter. The text is tokenised apart on its two sides, so one inside a special token defuses that.
BREAK = "\ufdd0"


class Codec:
    """Turns text and images into a model's token ids.

    Args:
        tokenizer: A tokenizer, or a processor that holds one.
        model: Gives the size of the vocabulary and the tokens that end a text.
    """

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.vision = Vision(tokenizer, model.config) if hasattr(tokenizer, "image_processor") else None
        self._has_vision_tower = getattr(model.config, "vision_config", None) is not None
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.template_owner = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        self.vocabulary_size: int = model.config.get_text_config().vocab_size
        named = {self.tokenizer.eos_token_id}
        for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
            ids = getattr(config, "eos_token_id", None)
            named.update(ids if isinstance(ids, list | tuple) else [ids])
        self.eos_ids = sorted(one for one in named if one is not None and one < self.vocabulary_size)

    def images_in(self, row: Mapping[str, Any]) -> list[Any]:
        """A row's images. For a text-only model, only values that are clearly pictures count, and others are data."""
        images = images_of(row)
        if self.vision or self._has_vision_tower:
            return images
        return [one for one in images if _is_picture(one)]

    def expand(self, compact_ids: Sequence[int], files: Sequence[Any] = ()) -> tuple[Sequence[int], Images | None]:
        """Checks a prompt's ids, and replaces each image's one placeholder with all of that image's tokens."""
        if not compact_ids or max(compact_ids) >= self.vocabulary_size or min(compact_ids) < 0:
            raise InputError("The prompt has no tokens, or one that the model lacks.")
        return self.vision.expand(compact_ids, files) if self.vision else (compact_ids, None)

    def encode_text(self, text: str) -> list[int]:
        return list(self.encode_texts([text])[0])

    def encode_texts(self, texts: Sequence[str]) -> list["array[int]"]:
        """Plain texts, each with one BOS if the tokenizer uses it."""
        lacks_bos = [not self.begins_with_bos(text) for text in texts]
        lacking = [text for text, lacks in zip(texts, lacks_bos, strict=True) if lacks]
        having = [text for text, lacks in zip(texts, lacks_bos, strict=True) if not lacks]
        as_written = iter(_encode(self.tokenizer, having, add_special_tokens=False))
        with_added = iter(_encode(self.tokenizer, lacking, add_special_tokens=True))
        return [next(with_added if lacks else as_written) for lacks in lacks_bos]

    def begins_with_bos(self, text: str) -> bool:
        return bool(self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))


def encode_rendered(tokenizer: Any, texts: Sequence[str]) -> list["array[int]"]:
    """Encodes what a chat template wrote. That has its own BOS, so none is added."""
    pieces = iter(_encode(tokenizer, [piece for text in texts for piece in text.split(BREAK)], False))
    encoded = []
    for text in texts:
        encoded.append(next(pieces))
        for _ in range(text.count(BREAK)):
            encoded[-1] += next(pieces)
    return encoded


def any_of(tokens: Iterable[str | None]) -> re.Pattern[str]:
    """A pattern that matches the longest of these tokens. With no tokens it matches nothing."""
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _encode(tokenizer: Any, texts: list[str], add_special_tokens: bool) -> list["array[int]"]:
    encoded = []
    for start in range(0, len(texts), _TEXTS_PER_CALL):
        batch = tokenizer(texts[start : start + _TEXTS_PER_CALL], add_special_tokens=add_special_tokens, verbose=False)
        encoded += [array("i", ids) for ids in batch["input_ids"]]
    return encoded


def _is_picture(value: Any) -> bool:
    if isinstance(value, str | Path):
        return Path(value).suffix.lower() in _IMAGE_SUFFIXES and Path(value).is_file()
    if isinstance(value, Mapping):
        return any(map(_is_picture, value.values()))
    return isinstance(value, bytes) or hasattr(value, "getexif")
