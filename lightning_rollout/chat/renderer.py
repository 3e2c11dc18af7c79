"""The one place where messages become token ids, and sampled ids become a message."""

import warnings
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from lightning_rollout.chat.codec import BREAK, Codec, encode_rendered
from lightning_rollout.chat.histories import Histories, History
from lightning_rollout.chat.images import File, with_images, without_images
from lightning_rollout.chat.messages import continued, is_chat, read_tools, text_of
from lightning_rollout.chat.replies import Reply, ReplyReader
from lightning_rollout.chat.template import ChatTemplate
from lightning_rollout.errors import ContextFullError, InputError, naming_row
from lightning_rollout.records import Images, Message, Messages, Prompt, Schema

_MOST_CHARACTERS_A_TOKEN = 32
_ENDING_CHARACTERS = 96  # enough for a reply's header and a prefilled opening of its thinking


@dataclass(frozen=True)
class ChatFormat:
    """How a run turns its rows' prompts into chats."""

    chat: bool | None = None  # whether plain text is a user's message; None: only if there is a system prompt
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.chat is False and self.system_prompt is not None:
            raise InputError("A `system_prompt` needs the chat template, which `chat=False` turns off.")

    def messages(self, content: str | Messages, images: Sequence[Any] = ()) -> Messages | None:
        """The prompt as a chat with the system prompt and images, or None for text that goes to the model as it is."""
        if isinstance(content, str):
            if not self.chat and self.system_prompt is None and not images:
                return None
            content = [{"role": "user", "content": content}]
        if self.system_prompt is not None and not (content and content[0]["role"] in ("system", "developer")):
            content = [{"role": "system", "content": self.system_prompt}, *content]
        return with_images(content, images) if images else content


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt as the model reads it."""

    text: str
    token_ids: Sequence[int]
    images: Images | None
    ending: str  # the end of the text, which tells the parser whether the prompt has opened the thinking
    gap: Sequence[int] | None = None  # the ids from the end of the model's last reply on, if the chat has one


class Renderer:
    """Turns prompts into token ids. Its `reader` turns sampled ids back into a message."""

    def __init__(self, codec: Codec, form: ChatFormat) -> None:
        self.codec = codec
        self.form = form
        tokenizer = codec.tokenizer
        eos_tokens = tokenizer.convert_ids_to_tokens(codec.eos_ids)
        self.template = ChatTemplate(codec.template_owner, form.template_kwargs, eos_tokens)
        turn_ends = tokenizer.convert_tokens_to_ids(list(self.template.traits.turn_ends))
        # One of these inside a completion would claim an image that is not there.
        image_ids = [codec.vision.placeholder_id, codec.vision.token_id] if codec.vision else []
        known = [one for one in turn_ends if one < codec.vocabulary_size]
        self.end_ids = tuple(sorted({*codec.eos_ids, *known}))  # of a text or a turn
        self.stop_ids = tuple(sorted({*self.end_ids, *image_ids}))
        self.reader = ReplyReader(tokenizer, self.template, self.stop_ids)

    def render_rows(self, rows: dict[int, dict[str, Any]], key: str, source: str) -> list[Prompt]:
        """Renders the column `key` of each row. `rows` is keyed by place, and `source` names the set in messages."""
        unencoded = {}
        texts = {}
        files = {}
        for index, row in rows.items():
            with naming_row(source, index):
                unencoded[index], texts[index], files[index] = self._render_row(index, row, key)
        chats = [index for index, prompt in unencoded.items() if prompt.messages]
        plain = [index for index, prompt in unencoded.items() if not prompt.messages]
        encoded = encode_rendered(self.codec.tokenizer, [texts[index] for index in chats])
        encoded += self.codec.encode_texts([texts[index] for index in plain])
        compact_ids = dict(zip(chats + plain, encoded, strict=True))
        prompts = []
        for index, prompt in unencoded.items():
            with naming_row(source, index):
                token_ids, images = self.codec.expand(compact_ids[index], files[index])
            prompts.append(replace(prompt, token_ids=token_ids, images=images))
        if plain and self.form.chat is None and self.codec.has_template:
            text = texts[plain[0]]
            ids = compact_ids[plain[0]]
            if not self.codec.begins_with_bos(text) and set(ids).isdisjoint(self.stop_ids):
                warnings.warn(
                    f"The prompts in {source} are plain text, so the model's chat template is not used. "
                    "Set chat=True to send each as a user's message, or chat=False to keep them as they are.",
                    stacklevel=1,
                )
        return prompts

    def render(
        self,
        prompt: Any,
        tools: Sequence[Schema] = (),
        histories: Histories | None = None,
        context_length: int = 1 << 30,
    ) -> RenderedPrompt:
        """Renders a chat, text or token ids. A reply that is in `histories` keeps the ids that were sampled."""
        codec = self.codec
        if isinstance(prompt, str):
            text_ids = codec.encode_text(_within(prompt, context_length))
            token_ids, images = codec.expand(text_ids)
            return RenderedPrompt(prompt, token_ids, images, ending=prompt[-_ENDING_CHARACTERS:])
        if not is_chat(prompt):
            token_ids, images = codec.expand(prompt)
            return RenderedPrompt("", token_ids, images, ending=codec.tokenizer.decode(list(prompt[-8:])))
        messages, files = self._without_images(prompt, tools)
        messages, before, reply = self._around_last_reply(messages, tools, histories)
        text = _within(self.template.render(messages, tools), context_length)
        ids = None
        gap = None
        if histories and reply:
            ids, gap = self._reusing(text, before, reply, tools, histories)
        if not ids:
            ids = encode_rendered(codec.tokenizer, [text])[0]
        token_ids, images = codec.expand(ids, files)
        return RenderedPrompt(text, token_ids, images, ending=self._ending(messages, text), gap=gap)

    def remember(self, prompt: RenderedPrompt, reply: Reply, histories: Histories) -> None:
        """Adds a reply's ids to `histories`, for a later `render` of a chat that holds the reply."""
        sampled = self.reader.without_stop(reply.completion)
        ids = array("i", prompt.images.compact_ids if prompt.images else prompt.token_ids) + array("i", sampled)
        stop_id = next(iter(reply.completion.token_ids[len(sampled) :]), None)
        history = History(ids, stop_id, reply.thinking)
        histories.add(prompt.text, reply, history)
        if reply.verbatim:  # as a workflow or a client may pass it on
            histories.add(prompt.text, {"content": reply.verbatim.text}, history)

    def _render_row(self, index: int, row: dict[str, Any], key: str) -> tuple[Prompt, str, list[File]]:
        content = row[key]
        chat = self.form.messages(content, self.codec.images_in(row))
        if chat is None:
            return Prompt(index, content, row, (), ending=content[-_ENDING_CHARACTERS:]), content, []
        tools = read_tools(row.get("tools"))
        messages, files = self._without_images(chat, tools)
        said = [text_of(message["content"]) for message in messages if message["role"] != "system"]
        if len(said) == 1 and self.template.is_applied(said[0]):
            raise InputError(
                "The user's message already holds a whole templated prompt, which would be templated again. "
                "Store only what the user says, or store the prompt as plain text and set `chat=False`."
            )
        text = self.template.render(messages, tools)
        prompt = Prompt(index, content, row, (), messages=chat, tools=tools, ending=self._ending(messages, text))
        return prompt, text, files

    def _without_images(self, messages: Messages, tools: Sequence[Schema]) -> tuple[Messages, list[File]]:
        if tools:
            self.reader.check_calls()
        return without_images(messages, bool(self.codec.vision))

    def _ending(self, messages: Messages, text: str) -> str:
        if messages[-1]["role"] != "assistant":
            return text[-_ENDING_CHARACTERS:]
        thinking = self.template.traits.thinking
        prefill = text_of(messages[-1]["content"])
        return thinking.opener if prefill.rfind(thinking.opener) > prefill.rfind(thinking.closer) else ""

    def _around_last_reply(
        self, messages: Messages, tools: Sequence[Schema], histories: Histories | None
    ) -> tuple[Messages, Messages, Message | None]:
        """Returns the chat, the messages before its last finished reply, and that reply.

        In the chat, a prefill and the reply that continued it are joined into one message.
        """
        chat: Messages = []
        before: Messages = []
        reply = None
        for place, message in enumerate(messages):
            if histories and chat and message["role"] == "assistant":
                if place < len(messages) - 1:
                    before = list(chat)
                    reply = message
                if chat[-1]["role"] == "assistant" and histories.find(self.template.render(chat, tools), message):
                    message = continued(chat.pop(), message)
            chat.append(message)
        return chat, before, reply

    def _reusing(
        self, text: str, before: Messages, reply: Message, tools: Sequence[Schema], histories: Histories
    ) -> tuple["array[int] | None", Sequence[int] | None]:
        """Returns the ids of `text` with the sampled ids of `reply` kept, and the ids that follow that reply.

        The first is None if the template has rewritten what the model wrote or read. Both are None if the reply is not
        in `histories`, or its end cannot be found.
        """
        tokenizer = self.codec.tokenizer
        turn_end = self.template.turn_end
        prompt = self.template.render(before, tools)
        history = histories.find(prompt, reply)
        # The reply's end is found by counting turns, and not characters, since earlier turns may have been rewritten.
        turns_before = len(turn_end.findall(prompt))
        end = next(islice(turn_end.finditer(text), turns_before, None), None)
        is_split = len(reply.get("tool_calls", ())) > 1 and not self.template.traits.takes_several_calls
        if history is None or end is None or is_split:
            return None, None
        (gap,) = encode_rendered(tokenizer, [text[end.start() :]])
        call_format = self.template.traits.calls
        own_end = call_format.own_end if call_format else None
        if own_end and history.stop_id is not None and tokenizer.convert_ids_to_tokens(history.stop_id) == own_end:
            gap[0] = history.stop_id
        if not text.startswith(prompt) or end.start() < len(prompt):
            return None, gap
        if history.thinking is not None:
            turn = text[len(prompt) : end.start()].replace(BREAK, "")
            kept = self.reader.thinking_in(turn, self._ending(before, prompt))
            if kept is None or not kept.startswith(history.thinking):
                return None, gap
        return array("i", history.token_ids) + gap, gap


def _within(text: str, context_length: int) -> str:
    """Refuses at once what would take seconds to tokenise, only to be too long."""
    if len(text) > _MOST_CHARACTERS_A_TOKEN * context_length:
        raise ContextFullError(f"The prompt has {len(text)} characters", context_length)
    return text
