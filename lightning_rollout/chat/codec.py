"""The one place where text becomes token ids, and sampled ids become text."""

import re
import warnings
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_rollout.chat.images import Vision, images_of, with_images, without_images
from lightning_rollout.errors import InputError
from lightning_rollout.records import Completion, Images, Messages

_TEXTS_PER_CALL = 4096
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
BREAK = "\ufdd0"  # a noncharacter, which keeps the text on its two sides out of one token

Encoded = tuple[Sequence[int], Images | None]


@dataclass(frozen=True)
class ChatFormat:
    chat: bool | None = None  # whether plain text is a user's message; None: only if there is a system prompt
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.chat is False and self.system_prompt is not None:
            raise InputError("A `system_prompt` needs the chat template, which `chat=False` turns off.")

    def messages(self, content: str | Messages, images: Sequence[Any] = ()) -> Messages | None:
        """None for text that goes to the model as it is."""
        if isinstance(content, str):
            if not self.chat and self.system_prompt is None and not images:
                return None
            content = [{"role": "user", "content": content}]
        # Arrow gives every message the keys of all the others, and templates test for a key's presence.
        messages = [{key: value for key, value in message.items() if value is not None} for message in content]
        if self.system_prompt is not None and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return with_images(messages, images) if images else messages


class Codec:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        """`tokenizer` may be a processor that holds one."""
        self.vision = Vision(tokenizer, model.config) if hasattr(tokenizer, "image_processor") else None
        self.tokenizer, self._templated_by = getattr(tokenizer, "tokenizer", tokenizer), tokenizer
        self.has_template = bool(tokenizer.chat_template)
        stops = {self.tokenizer.eos_token_id}
        for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
            ids = getattr(config, "eos_token_id", None)
            stops.update(ids if isinstance(ids, list | tuple) else [ids])
        self._vocabulary = model.config.get_text_config().vocab_size
        known = sorted(stop for stop in stops if stop is not None and stop < self._vocabulary)
        self.end_of_turn = _any_of(self.tokenizer.convert_ids_to_tokens(known))
        # One of these inside a completion would claim an image that is not there.
        image_ids = [self.vision.placeholder_id, self.vision.token_id] if self.vision else []
        self.stop_ids = tuple(sorted({*known, *image_ids}))
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = _any_of(special + self.tokenizer.convert_ids_to_tokens(list(self.stop_ids)))

    def images_in(self, row: Mapping[str, Any]) -> list[Any]:
        """To a model that reads none, such a column is just a column, unless it holds or names a picture."""
        images = images_of(row)
        if self.vision:
            return images
        return [one for one in images if _is_picture(one)]

    def encode(self, rows: dict[int, dict[str, Any]], key: str, form: ChatFormat, source: str) -> list[Encoded]:
        """The prompts in the column `key`. `rows` is keyed by place, for messages."""
        rendered, files = [], []
        for index, row in rows.items():
            with naming_row(source, index):
                messages = form.messages(row[key], self.images_in(row))
                messages, own = without_images(messages, bool(self.vision)) if messages else (None, [])
                rendered.append((row[key], False) if messages is None else (self.render(messages, form), True))
                files.append(own)
        bos = self.tokenizer.bos_token
        # Templated text, and text that the user began with a BOS, must not get a second one.
        bare = [not templated and not (bos and text.startswith(bos)) for text, templated in rendered]
        compact: list[Sequence[int]] = [()] * len(rendered)
        for add_special_tokens in (False, True):
            places = [place for place, is_bare in enumerate(bare) if is_bare == add_special_tokens]
            for start in range(0, len(places), _TEXTS_PER_CALL):
                chunk = places[start : start + _TEXTS_PER_CALL]
                texts = [rendered[place][0] for place in chunk]
                batch = self.tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
                for place, ids in zip(chunk, batch, strict=True):
                    compact[place] = array("i", ids)
        encoded = []
        for index, ids, own in zip(rows, compact, files, strict=True):
            with naming_row(source, index):
                encoded.append(self.expand(ids, own))
        untemplated = bare[0] and not set(compact[0]) & set(self.stop_ids)
        if untemplated and form.chat is None and self.has_template:
            warnings.warn(
                f"The prompts in {source} are plain text, so the model's chat template is not used. "
                "Set chat=True to send each as a user's message, or chat=False to keep them as they are.",
                stacklevel=1,
            )
        return encoded

    def expand(self, compact_ids: Sequence[int], files: Sequence[Any] = ()) -> Encoded:
        if not compact_ids or max(compact_ids) >= self._vocabulary or min(compact_ids) < 0:
            raise InputError("The prompt has no tokens, or one that the model lacks.")
        return self.vision.expand(compact_ids, files) if self.vision else (compact_ids, None)

    def encode_text(self, text: str) -> list[int]:
        """Plain text, with one BOS if the tokenizer uses it."""
        bos = self.tokenizer.bos_token
        return list(
            self.tokenizer(text, add_special_tokens=not (bos and text.startswith(bos)), verbose=False).input_ids
        )

    def encode_rendered(self, text: str) -> "array[int]":
        pieces = self.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return array("i", [token for piece in pieces for token in piece])

    def as_plain_text(self, text: str) -> str:
        """So that `encode_rendered` finds no special token in it, with which a tool could end its own turn."""
        return self._special.sub(lambda token: token[0][0] + BREAK + token[0][1:], text)

    def render(self, messages: Messages, form: ChatFormat, **options: Any) -> str:
        if not self.has_template:
            raise InputError("The prompt is a chat, but the tokenizer has no chat template.")
        prefilled = messages[-1]["role"] == "assistant"
        ending = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        try:
            options = form.template_kwargs | ending | options
            return str(self._templated_by.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise InputError(f"The chat template refused the messages: {error}") from error

    def without_stop(self, completion: Completion) -> list[int]:
        ids = completion.token_ids
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def decode(self, completion: Completion, skip_special_tokens: bool = True) -> str:
        return str(self.tokenizer.decode(self.without_stop(completion), skip_special_tokens=skip_special_tokens))


@contextmanager
def naming_row(source: str, index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}, row {index + 1}: {error}") from error


def _any_of(tokens: list[str | None]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _is_picture(value: Any) -> bool:
    if isinstance(value, str | Path):
        return Path(value).suffix.lower() in _IMAGE_SUFFIXES and Path(value).is_file()
    if isinstance(value, Mapping):
        return any(map(_is_picture, value.values()))
    return isinstance(value, bytes) or hasattr(value, "getexif")
