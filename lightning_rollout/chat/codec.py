"""The one place where text becomes token ids, and sampled ids become text."""

import warnings
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_rollout.errors import InputError
from lightning_rollout.records import Completion, Messages

_TEXTS_PER_CALL = 4096


@dataclass(frozen=True)
class ChatFormat:
    chat: bool | None = None  # whether plain text is a user's message; None: only if there is a system prompt
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.chat is False and self.system_prompt is not None:
            raise InputError("A `system_prompt` needs the chat template, which `chat=False` turns off.")

    def messages(self, content: str | Messages) -> Messages | None:
        """None for text that goes to the model as it is."""
        if isinstance(content, str):
            if not self.chat and self.system_prompt is None:
                return None
            content = [{"role": "user", "content": content}]
        # Arrow gives every message the keys of all the others, and templates test for a key's presence.
        messages = [{key: value for key, value in message.items() if value is not None} for message in content]
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages


class Codec:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer = tokenizer
        stops = {tokenizer.eos_token_id}
        for config in (model.config.get_text_config(), getattr(model, "generation_config", None)):
            ids = getattr(config, "eos_token_id", None)
            stops.update(ids if isinstance(ids, list | tuple) else [ids])
        self._vocabulary = model.config.get_text_config().vocab_size
        self.stop_ids = tuple(sorted(stop for stop in stops if stop is not None and stop < self._vocabulary))

    def encode(self, contents: dict[int, str | Messages], form: ChatFormat, source: str) -> list[Sequence[int]]:
        """`contents` is keyed by row, for messages."""
        rendered = [self._render(content, form, f"{source}, row {row + 1}") for row, content in contents.items()]
        bos = self._tokenizer.bos_token
        # Templated text, and text that the user began with a BOS, must not get a second one.
        bare = [not templated and not (bos and text.startswith(bos)) for text, templated in rendered]
        encoded: list[Sequence[int]] = [()] * len(rendered)
        for add_special_tokens in (False, True):
            places = [place for place, is_bare in enumerate(bare) if is_bare == add_special_tokens]
            for start in range(0, len(places), _TEXTS_PER_CALL):
                chunk = places[start : start + _TEXTS_PER_CALL]
                texts = [rendered[place][0] for place in chunk]
                batch = self._tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
                for place, ids in zip(chunk, batch, strict=True):
                    encoded[place] = array("i", ids)
        for row, ids in zip(contents, encoded, strict=True):
            if not ids or max(ids) >= self._vocabulary:
                raise InputError(f"{source}, row {row + 1}: the tokenizer gave no tokens, or one that the model lacks.")
        untemplated = bare[0] and not set(encoded[0]) & set(self.stop_ids)
        if untemplated and form.chat is None and self._tokenizer.chat_template:
            warnings.warn(
                f"The prompts in {source} are plain text, so the model's chat template is not used. "
                "Set chat=True to send each as a user's message, or chat=False to keep them as they are.",
                stacklevel=1,
            )
        return encoded

    def decode(self, completion: Completion) -> str:
        ids = completion.token_ids[:-1] if completion.finish_reason == "stop" else completion.token_ids
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _render(self, content: str | Messages, form: ChatFormat, place: str) -> tuple[str, bool]:
        messages = form.messages(content)
        if messages is None:
            return str(content), False
        if not self._tokenizer.chat_template:
            raise InputError(f"{place} is a chat, but the tokenizer has no chat template.")
        prefilled = messages[-1]["role"] == "assistant"
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **form.template_kwargs,
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"{place}: the chat template refused it: {error}") from error
        return text, True
