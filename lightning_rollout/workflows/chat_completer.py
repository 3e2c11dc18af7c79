"""One call of the model: a chat or text in, a message and its sampled tokens out."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from lightning_rollout.chat.histories import Histories
from lightning_rollout.chat.messages import is_chat, plain_data, read_messages
from lightning_rollout.chat.renderer import RenderedPrompt, Renderer
from lightning_rollout.chat.replies import Reply
from lightning_rollout.chat.text_stream import TextStream
from lightning_rollout.errors import ContextFullError
from lightning_rollout.records import Completion, Messages, Request, Sampling, Schema

# Asks an engine for a completion. The second argument, if given, gets the new tokens as they are sampled,
# and ends the sampling by returning True.
Complete = Callable[[Request, Callable[[list[int]], object] | None], Awaitable[Completion]]
Input = Messages | str | list[int]


def read_input(prompt: Input) -> Input:
    """Checks and copies a prompt, so that a workflow cannot change it while the model replies."""
    return read_messages(prompt) if is_chat(prompt) else plain_data(prompt)


@dataclass
class ChatCompleter:
    """Renders a prompt, has an engine complete it, and parses the sampled tokens into a message.

    It remembers the ids of its replies in `histories`, so that a chat which goes on keeps the ids that were sampled.
    """

    renderer: Renderer
    sample: Complete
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
        """Calls the model once. `prompt` must have been through `read_input`."""
        reader = self.renderer.reader
        find_calls = bool(tools)
        is_parsed = is_chat(prompt) or find_calls  # the continuation of plain text stays in one piece
        rendered = self.renderer.render(prompt, plain_data(tools), self.histories, self.context_length)
        request = self._request(rendered, seed, max_tokens)

        # While the engine samples, tokens go to `text_stream`, and its text goes through `content_stream`, which
        # leaves out the thinking, to `on_text`.
        content_stream = reader.stream(rendered.ending, on_text) if on_text and is_parsed else None
        text_stream = None
        if stop or on_text:
            hidden_ids = reader.hidden_ids(rendered.ending, find_calls) if is_parsed else reader.special_ids
            receiver = content_stream.add if content_stream else on_text
            if find_calls:  # whether text is for the reader or part of a call is known only at the end
                receiver = None
            text_stream = TextStream(self.renderer.codec.tokenizer, hidden_ids, stop, receiver)

        completion = await self.sample(request, text_stream.add if text_stream else None)
        cut_text = None  # the text before a stop string, if one appeared
        if text_stream:
            unseen = reader.without_stop(completion)[text_stream.tokens :]
            if text_stream.add(unseen):
                completion = _truncated(completion, text_stream.tokens)
                cut_text = text_stream.text

        reply = reader.read(completion, rendered.ending, tools, find_calls, seed, cut_text)
        reply.prompt_gap = rendered.gap
        if is_chat(prompt):
            # The sampled ids include the stop string. They can be reused only if a workflow adds that string to the
            # message again, so they are remembered under the uncut message.
            uncut = reply if cut_text is None else reader.read(completion, rendered.ending, tools, find_calls, seed)
            self.renderer.remember(rendered, reply if "tool_calls" in reply else uncut, self.histories)
        if not is_parsed:
            text = reader.decode(reader.without_stop(completion)) if cut_text is None else cut_text
            reply.clear()
            reply.update(role="assistant", content=text)

        if content_stream:
            content_stream.finish(reply["content"])
        elif text_stream:
            text_stream.show(reply["content"])
        return reply

    def _request(self, rendered: RenderedPrompt, seed: int, max_tokens: int | None) -> Request:
        room = self.context_length - len(rendered.token_ids)
        if room < 1:
            raise ContextFullError(f"The prompt has {len(rendered.token_ids)} tokens", self.context_length)
        limit = min(self.sampling.max_tokens, room, max_tokens or room)
        return Request(rendered.token_ids, replace(self.sampling, max_tokens=limit), seed, rendered.images)


def _truncated(completion: Completion, count: int) -> Completion:
    """The completion as if it had stopped after `count` tokens."""
    experts = completion.routed_experts
    return replace(
        completion,
        token_ids=completion.token_ids[:count],
        logprobs=completion.logprobs[:count],
        finish_reason="stop",
        routed_experts=None if experts is None else experts[: len(completion.prompt_ids) + count - 1],
    )
