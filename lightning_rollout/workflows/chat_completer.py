"""One call of the model: a chat or text in, a message and its sampled tokens out."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from lightning_rollout.chat.histories import Histories
from lightning_rollout.chat.messages import is_chat, plain_data, read_messages
from lightning_rollout.chat.renderer import Renderer
from lightning_rollout.chat.replies import Reply
from lightning_rollout.chat.text_stream import TextStream
from lightning_rollout.errors import ContextFullError
from lightning_rollout.records import Completion, Messages, Request, Sampling, Schema

Sample = Callable[[Request, Callable[[list[int]], object] | None], Awaitable[Completion]]
Input = Messages | str | list[int]


def read_input(prompt: Input) -> Input:
    """A copy, which a workflow cannot change while the model replies."""
    return read_messages(prompt) if is_chat(prompt) else plain_data(prompt)


@dataclass
class ChatCompleter:
    renderer: Renderer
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
        """`prompt` is a result of `read_input`."""
        renderer, reader, find_calls = self.renderer, self.renderer.reader, bool(tools)
        rendered = renderer.render(prompt, plain_data(tools), self.histories, self.context_length)
        if (room := self.context_length - len(rendered.token_ids)) < 1:
            raise ContextFullError(f"The prompt has {len(rendered.token_ids)} tokens", self.context_length)
        limit = min(self.sampling.max_tokens, room, max_tokens or room)
        request = Request(rendered.token_ids, replace(self.sampling, max_tokens=limit), seed, rendered.images)
        is_parsed = is_chat(prompt) or find_calls  # text that is continued stays whole
        content = reader.stream(rendered.ending, on_text) if on_text and is_parsed else None
        stream = None
        if stop or on_text:
            hidden = reader.hidden_ids(rendered.ending, find_calls) if is_parsed else reader.special_ids
            # With tools, whether text is for the reader or part of a call is known only at the end.
            receiver = None if find_calls else content.add if content else on_text
            stream = TextStream(renderer.codec.tokenizer, hidden, stop, receiver)
        completion, cut_text = await self.sample(request, stream.add if stream else None), None
        if stream and stream.add(reader.without_stop(completion)[stream.tokens :]):
            completion, cut_text = _first(stream.tokens, completion), stream.text
        reply = reader.read(completion, rendered.ending, tools, find_calls, seed, cut_text)
        reply.prompt_gap = rendered.gap
        if is_chat(prompt):
            # The ids hold the stop string, so they stand only for a message to which a workflow adds it again.
            whole = reply if cut_text is None else reader.read(completion, rendered.ending, tools, find_calls, seed)
            renderer.remember(rendered, reply if "tool_calls" in reply else whole, self.histories)
        if not is_parsed:
            text = reader.decode(reader.without_stop(completion)) if cut_text is None else cut_text
            reply.clear()
            reply.update(role="assistant", content=text)
        if content:
            content.finish(reply["content"])
        elif stream:
            stream.show(reply["content"])
        return reply


def _first(count: int, completion: Completion) -> Completion:
    experts = completion.routed_experts
    return replace(
        completion,
        token_ids=completion.token_ids[:count],
        logprobs=completion.logprobs[:count],
        finish_reason="stop",
        routed_experts=None if experts is None else experts[: len(completion.prompt_ids) + count - 1],
    )
