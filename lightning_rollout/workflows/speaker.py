"""One call of the model: a chat or text in, a message and its sampled tokens out."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_rollout.chat.dialogue import Dialogue, Histories, Opening, is_chat
from lightning_rollout.chat.text_stream import TextStream
from lightning_rollout.chat.tool_format import Schema
from lightning_rollout.errors import ContextFullError
from lightning_rollout.records import Completion, Messages, Request, Sampling, derive_seed

Sample = Callable[[Request, Callable[[list[int]], object] | None], Awaitable[Completion]]
Input = Messages | str | list[int]


class Reply(dict[str, Any]):
    """The assistant's message, to append to the chat."""

    completion: Completion
    malformed: str | None = None  # what is wrong with a tool call that it tried to make


@dataclass
class Speaker:
    dialogue: Dialogue
    sample: Sample
    sampling: Sampling
    context_length: int
    histories: Histories = field(default_factory=Histories)

    async def reply(
        self,
        prompt: Input,
        seed: int,
        tools: Sequence[Schema] = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> Reply:
        codec = self.dialogue.codec
        opening = self.dialogue.open(prompt, tools, self.histories, self.context_length)
        if (room := self.context_length - len(opening.token_ids)) < 1:
            raise ContextFullError(f"The prompt has {len(opening.token_ids)} tokens", self.context_length)
        limit = min(self.sampling.max_tokens, room, max_tokens or room)
        request = Request(opening.token_ids, replace(self.sampling, max_tokens=limit), seed, opening.images)
        # With tools, whether text is for the reader or part of a call is known only at the end.
        stream = TextStream(codec.tokenizer, stop, None if tools else on_text) if stop or on_text else None
        completion = await self.sample(request, stream.add if stream else None)
        text = codec.decode(completion)
        if stream and stream.add(codec.without_stop(completion)[stream.tokens :]):
            completion, text = _first(stream.tokens, completion), stream.text
        reply = Reply(role="assistant", content=text)
        reply.completion = completion
        if is_chat(prompt):
            self.dialogue.remember(opening, completion, self.histories)
        if tools and completion.finish_reason == "stop":
            written = text if stream and stream.stopped else codec.decode(completion, skip_special_tokens=False)
            self._find_calls(reply, written, opening, tools, seed)
        if on_text and tools and reply["content"]:
            on_text(reply["content"])
        elif stream:
            stream.show(text)
        return reply

    def _find_calls(self, reply: Reply, text: str, opening: Opening, tools: Sequence[Schema], seed: int) -> None:
        try:
            message = self.dialogue.tool_format.parse(text, opening.text, tools)
        except ValueError as error:
            reply.malformed = str(error)
            return
        if calls := message.pop("tool_calls"):
            reply |= {"content": ""} | message
            # Nine letters and digits, as Mistral's templates demand.
            ids = [f"{derive_seed(seed, place):014x}"[-9:] for place in range(len(calls))]
            reply["tool_calls"] = [
                {"id": name, "type": "function", "function": call} for name, call in zip(ids, calls, strict=True)
            ]


def _first(count: int, completion: Completion) -> Completion:
    experts = completion.routed_experts
    return replace(
        completion,
        token_ids=completion.token_ids[:count],
        logprobs=completion.logprobs[:count],
        finish_reason="stop",
        routed_experts=None if experts is None else experts[: len(completion.prompt_ids) + count - 1],
    )
