"""Replies in OpenAI's shapes, whole or as chunks."""

import json
import math
import secrets
import time
from typing import Any

from lightning_rollout.chat.replies import Reply
from lightning_rollout.endpoint import schema


class Answer:
    """Builds the response to one request: a whole body, or the chunks of a stream."""

    def __init__(self, request: schema.Chat | schema.Text, tokenizer: Any) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._is_chat = isinstance(request, schema.Chat)
        self.id = ("chatcmpl-" if self._is_chat else "cmpl-") + secrets.token_hex(16)
        self._head = {"id": self.id, "created": int(time.time()), "model": request.model}

    def choice_ids(self) -> list[str]:
        """The id by which feedback names each choice."""
        return [self.id] if self._request.n == 1 else [f"{self.id}:{index}" for index in range(self._request.n)]

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        choices = []
        for index, reply in enumerate(replies):
            content = reply["content"]
            if not content:
                content = None if "tool_calls" in reply else ""
            body = {"message": _message(reply) | {"content": content}} if self._is_chat else {"text": content}
            choices.append({"index": index} | body | self._ending(reply))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": _usage(replies)}

    def opening_chunks(self) -> list[dict[str, Any]]:
        if not self._is_chat:
            return []
        delta = {"role": "assistant", "content": ""}
        return [self._chunk(index, {"delta": delta}) for index in range(self._request.n)]

    def text_chunk(self, index: int, text: str) -> dict[str, Any]:
        return self._chunk(index, {"delta": {"content": text}} if self._is_chat else {"text": text})

    def closing_chunks(self, replies: list[Reply]) -> list[dict[str, Any]]:
        """What is known only at the end: thinking, tool calls, finish reasons, logprobs and usage."""
        chunks = []
        for index, reply in enumerate(replies):
            delta = {name: value for name, value in _message(reply).items() if name not in ("role", "content")}
            for place, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = place
            body = {"delta": delta} if self._is_chat else {"text": ""}
            chunks.append(self._chunk(index, body | self._ending(reply)))
        if self._request.stream_options and self._request.stream_options.include_usage:
            chunks.append(chunks[0] | {"choices": [], "usage": _usage(replies)})
        return chunks

    def _chunk(self, index: int, choice: dict[str, Any]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": [{"index": index, "finish_reason": None} | choice]}

    def _ending(self, reply: Reply) -> dict[str, Any]:
        reason = "tool_calls" if "tool_calls" in reply else reply.completion.finish_reason
        # A text request asks for them with a number, which may be 0.
        wanted = self._request.logprobs is not None and self._request.logprobs is not False
        return {"finish_reason": reason, "logprobs": self._logprobs(reply) if wanted else None}

    def _logprobs(self, reply: Reply) -> dict[str, Any]:
        tokens = self._tokenizer.batch_decode([[token] for token in reply.completion.token_ids])
        values = [value if math.isfinite(value) else -9999.0 for value in reply.completion.logprobs]
        if not self._is_chat:
            return {"tokens": tokens, "token_logprobs": values}
        pairs = zip(tokens, values, strict=True)
        return {"content": [{"token": text, "logprob": value, "top_logprobs": []} for text, value in pairs]}


def _message(reply: Reply) -> dict[str, Any]:
    """The reply with each call's arguments as JSON text, as OpenAI sends them."""
    message = dict(reply)
    calls = []
    for call in reply.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        calls.append(call | {"function": function})
    if calls:
        message["tool_calls"] = calls
    return message


def _usage(replies: list[Reply]) -> dict[str, int]:
    prompt = len(replies[0].completion.prompt_ids)
    sampled = sum(len(one.completion.token_ids) for one in replies)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
