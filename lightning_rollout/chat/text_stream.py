"""The text of a completion while it is being sampled, up to a stop string."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class TextStream:
    def __init__(
        self, tokenizer: Any, hidden_ids: Collection[int], stops: Sequence[str], on_text: Callable[[str], object] | None
    ) -> None:
        self._tokenizer, self._decoder = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=False)
        self._hidden_ids = hidden_ids
        self._stops, self._on_text = stops, on_text or (lambda _: None)
        self._held_back = max(map(len, stops), default=1) - 1  # it may be the beginning of a stop string
        self._shown = 0
        self.text, self.tokens, self.stopped = "", 0, False

    def add(self, tokens: Sequence[int]) -> bool:
        """Returns whether a stop string has appeared. `tokens` then counts up to its end, and `text` ends before it."""
        for token in tokens:
            if self.stopped:
                break
            searched, self.tokens = max(0, len(self.text) - self._held_back), self.tokens + 1
            if token not in self._hidden_ids:
                self.text += self._decoder.step(self._tokenizer, token) or ""
            if places := [place for stop in self._stops if (place := self.text.find(stop, searched)) >= 0]:
                self.text, self.stopped = self.text[: min(places)], True
        self.show(self.text[: max(0, len(self.text) - self._held_back)])
        return self.stopped

    def show(self, text: str) -> None:
        if new := text[self._shown :]:
            self._shown = len(text)
            self._on_text(new)
