"""The text of a completion while it is being sampled, up to a stop string."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class TextStream:
    """Decodes tokens as they arrive, passes the text to `on_text`, and watches for stop strings.

    Attributes:
        text: All that is decoded so far, up to a stop string.
        tokens: How many tokens it has read, up to the end of a stop string.
    """

    def __init__(
        self, tokenizer: Any, hidden_ids: Collection[int], stops: Sequence[str], on_text: Callable[[str], object] | None
    ) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._hidden_ids = hidden_ids
        self._stops = stops
        self._on_text = on_text or (lambda _: None)
        self._held_back = max(map(len, stops), default=1) - 1  # it may be the beginning of a stop string
        self._shown = 0
        self.text = ""
        self.tokens = 0
        self.stopped = False

    def add(self, tokens: Sequence[int]) -> bool:
        """Reads more tokens, and returns whether a stop string has appeared."""
        for token in tokens:
            if self.stopped:
                break
            self.tokens += 1
            searched = max(0, len(self.text) - self._held_back)
            if token not in self._hidden_ids:
                self.text += self._decoder.step(self._tokenizer, token) or ""
            found = [self.text.find(stop, searched) for stop in self._stops]
            places = [place for place in found if place >= 0]
            if places:
                self.text = self.text[: min(places)]
                self.stopped = True
        self.show(self.text[: max(0, len(self.text) - self._held_back)])
        return self.stopped

    def show(self, text: str) -> None:
        """Passes on the part of `text` that has not been shown yet."""
        if new := text[self._shown :]:
            self._shown = len(text)
            self._on_text(new)
