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
        if self.system_prompt is not None and not (content and content[0]["role"] in ("system", "developer")):
            content = [{"role": "system", "content": self.system_prompt}, *content]
        return with_images(content, images) if images else content


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    token_ids: Sequence[int]
    images: Images | None
    ending: str  # by which the reply is parsed
    gap: Sequence[int] | None = None  # the ids from the end of the model's last reply on, if the chat has one


class Renderer:
    def __init__(self, codec: Codec, form: ChatFormat) -> None:
        self.codec, self.form, tokenizer = codec, form, codec.tokenizer
        eos_tokens = tokenizer.convert_ids_to_tokens(codec.eos_ids)
        self.template = ChatTemplate(codec.template_owner, form.template_kwargs, eos_tokens)
        turn_ends = tokenizer.convert_tokens_to_ids(list(self.template.traits.turn_ends))
        # One of these inside a completion would claim an image that is not there.
        image_ids = [codec.vision.placeholder_id, codec.vision.token_id] if codec.vision else []
        known = [one for one in turn_ends if one < codec.vocabulary_size]
        self.stop_ids = tuple(sorted({*codec.eos_ids, *known, *image_ids}))
        self.reader = ReplyReader(tokenizer, self.template, self.stop_ids)

    def render_rows(self, rows: dict[int, dict[str, Any]], key: str, source: str) -> list[Prompt]:
        """The prompts in the column `key`. `rows` is keyed by place, and `source` names them in messages."""
        unencoded, texts, files = {}, {}, {}
        for index, row in rows.items():
            with naming_row(source, index):
                unencoded[index], texts[index], files[index] = self._render_row(index, row, key)
        chats = [index for index, prompt in unencoded.items() if prompt.messages]
        plain = [index for index, prompt in unencoded.items() if not prompt.messages]
        encoded = encode_rendered(self.codec.tokenizer, [texts[index] for index in chats])
        encoded += self.codec.encode_texts([texts[index] for index in plain])
        compact_ids, prompts = dict(zip(chats + plain, encoded, strict=True)), []
        for index, prompt in unencoded.items():
            with naming_row(source, index):
                token_ids, images = self.codec.expand(compact_ids[index], files[index])
            prompts.append(replace(prompt, token_ids=token_ids, images=images))
        if plain and self.form.chat is None and self.codec.has_template:
            text, ids = texts[plain[0]], compact_ids[plain[0]]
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
        """`prompt` is a chat, text or token ids. A reply that is in `histories` keeps the ids that were sampled."""
        codec = self.codec
        if isinstance(prompt, str):
            text_ids = codec.encode_text(_within(prompt, context_length))
            return RenderedPrompt(prompt, *codec.expand(text_ids), prompt[-_ENDING_CHARACTERS:])
        if not is_chat(prompt):
            return RenderedPrompt("", *codec.expand(prompt), codec.tokenizer.decode(list(prompt[-8:])))
        messages, files = self._without_images(prompt, tools)
        messages, before, reply = self._around_last_reply(messages, tools, histories)
        text = _within(self.template.render(messages, tools), context_length)
        ids, gap = self._reusing(text, before, reply, tools, histories) if histories and reply else (None, None)
        ids = ids or encode_rendered(codec.tokenizer, [text])[0]
        return RenderedPrompt(text, *codec.expand(ids, files), self._ending(messages, text), gap)

    def remember(self, prompt: RenderedPrompt, reply: Reply, histories: Histories) -> None:
        sampled = self.reader.without_stop(reply.completion)
        ids = array("i", prompt.images.compact_ids if prompt.images else prompt.token_ids) + array("i", sampled)
        stop_id = next(iter(reply.completion.token_ids[len(sampled) :]), None)
        history = History(ids, stop_id, reply.thinking)
        histories.add(prompt.text, reply, history)
        if reply.verbatim:  # as a workflow or a client may pass it on
            histories.add(prompt.text, {"content": reply.verbatim.text}, history)

    def _render_row(self, index: int, row: dict[str, Any], key: str) -> tuple[Prompt, str, list[File]]:
        content = row[key]
        if (chat := self.form.messages(content, self.codec.images_in(row))) is None:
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
        thinking, prefill = self.template.traits.thinking, text_of(messages[-1]["content"])
        return thinking.opener if prefill.rfind(thinking.opener) > prefill.rfind(thinking.closer) else ""

    def _around_last_reply(
        self, messages: Messages, tools: Sequence[Schema], histories: Histories | None
    ) -> tuple[Messages, Messages, Message | None]:
        """The chat, in which a prefill and its reply are one message. Then the last reply's prompt, and that reply."""
        chat, before, reply = list[Message](), list[Message](), None
        for place, message in enumerate(messages):
            if histories and chat and message["role"] == "assistant":
                if place < len(messages) - 1:
                    before, reply = list(chat), message
                if chat[-1]["role"] == "assistant" and histories.find(self.template.render(chat, tools), message):
                    message = continued(chat.pop(), message)
            chat.append(message)
        return chat, before, reply

    def _reusing(
        self, text: str, before: Messages, reply: Message, tools: Sequence[Schema], histories: Histories
    ) -> tuple["array[int] | None", Sequence[int] | None]:
        """The ids of `text`, unless the template has rewritten what the model wrote or read. And the gap's ids."""
        tokenizer, turn_end = self.codec.tokenizer, self.template.turn_end
        prompt = self.template.render(before, tools)
        history = histories.find(prompt, reply)
        # Counted, because the turns before this one may have been rewritten.
        end = next(islice(turn_end.finditer(text), len(turn_end.findall(prompt)), None), None)
        is_split = len(reply.get("tool_calls", ())) > 1 and not self.template.traits.takes_several_calls
        if history is None or end is None or is_split:
            return None, None
        (gap,) = encode_rendered(tokenizer, [text[end.start() :]])
        own_end = self.template.traits.calls and self.template.traits.calls.own_end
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
