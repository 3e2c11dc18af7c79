"""The chat templates that TRL ships, each on a small byte-level tokenizer that has its tokens."""

import asyncio
import copy
import re
from contextlib import closing, contextmanager
from functools import cache
from importlib.resources import files

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lightning_rollout import TransformersEngine
from lightning_rollout.chat.codec import BREAK, Codec
from lightning_rollout.chat.renderer import ChatFormat, Renderer
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.workflows.chat_completer import ChatCompleter, read_input
from tests import tiny
from tests.runs import fit, make_module

FOLDER = files("trl") / "chat_templates"
NAMES = sorted(file.name.removesuffix(".jinja") for file in FOLDER.iterdir() if file.name.endswith(".jinja"))
VOCABULARY = 512
EOS = "<eos>"  # which no template writes by itself, as a base model's
_SPECIAL = re.compile(
    r"<\|[\w\"/]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>|</assistant>"
)
_ORDINARY = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # tokens that decoding keeps
_MERGES = [("t", "h"), ("i", "n"), ("a", "n"), ("e", "r"), ("o", "r"), ("1", "2")]


def make_tokenizer(name, eos=EOS, extra=()):
    template = (FOLDER / f"{name}.jinja").read_text()
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if name.startswith("lfm2"):  # the model's, though some of its templates never write them
        extra = [*extra, "<|tool_call_start|>", "<|tool_call_end|>"]
    core.add_special_tokens(sorted({*_SPECIAL.findall(template), *extra}))
    core.add_tokens([AddedToken(token, normalized=False) for token in _ORDINARY if token in template])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token=eos, pad_token="<pad>", chat_template=template
    )


@cache
def make_model():
    return tiny.make_model(vocab_size=VOCABULARY, eos_token_id=None, bos_token_id=None, max_position_embeddings=4096)


def make_renderer(name, tokenizer=None, **form):
    return Renderer(Codec(tokenizer or make_tokenizer(name), make_model()), ChatFormat(**form))


def sampled(tokenizer, text):
    """Letter by letter between the added tokens, as no tokenizer would write it."""
    added = "|".join(map(re.escape, sorted(tokenizer.get_added_vocab(), key=len, reverse=True)))
    pieces = [piece for piece in re.findall(f"{added}|.", text, re.DOTALL) if piece != BREAK]
    return [token for piece in pieces for token in tokenizer.backend_tokenizer.encode(piece).ids]


class Scripted:
    """A conversation in which the test writes the model's replies."""

    def __init__(self, renderer):
        self.renderer, self.tokenizer = renderer, renderer.codec.tokenizer
        self._speaker = ChatCompleter(renderer, self._sample, Sampling(4096), 1 << 20)

    def reply(self, prompt, text, tools=(), **options):
        self._ids = sampled(self.tokenizer, text)
        return asyncio.run(self._speaker.reply(read_input(prompt), 0, tools, **options))

    def next_prompt(self, chat, tools=()):
        return self.renderer.render(read_input(chat), tools, self._speaker.histories)

    def reuses(self, reply, chat, tools=()):
        """Whether the chat's ids begin with those that the reply was sampled after and with, but for its stop."""
        whole = [*reply.completion.prompt_ids, *reply.completion.token_ids[:-1]]
        return list(self.next_prompt(chat, tools).token_ids[: len(whole)]) == whole

    async def _sample(self, request, watch):
        for token in self._ids if watch else ():
            watch([token] if token not in self.renderer.stop_ids else [])
        reason = "stop" if self._ids[-1] in self.renderer.stop_ids else "length"
        return Completion(request.prompt_ids, self._ids, [0.0] * len(self._ids), reason, 0)


class ScriptedEngine(TransformersEngine):
    """Its replies are those of `script(prompt_ids)`."""

    async def generate(self, request, watch=None):
        ids = self.script(list(request.prompt_ids))
        reason = "stop" if ids[-1] in request.sampling.stop_ids else "length"
        return Completion(request.prompt_ids, ids, [-1.0] * len(ids), reason, 0)

    def run(self, tokenizer, replies, data, rollout, **trainer):
        """One step, in which a prompt that holds n of the replies gets the next."""
        self.script = lambda ids: next_reply(tokenizer, replies, ids)
        module = make_module(copy.deepcopy(make_model()), tokenizer=tokenizer)
        options = {"num_generations": 2, "max_completion_length": 300, "max_logprob_gap": None, "isolate": False}
        return fit(self, module, {"chat": None} | data, options | rollout, **{"max_steps": 1} | trainer)


@contextmanager
def scripted_engine():
    with closing(ScriptedEngine()) as engine:
        engine.start(make_model(), max_model_len=4096)
        yield engine


def next_reply(tokenizer, replies, prompt_ids):
    turn = tokenizer.decode(prompt_ids).count("<|im_start|>assistant") - 1
    return sampled(tokenizer, replies[max(0, turn)])


def results_of(reply, content="3"):
    return [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}
        for call in reply.get("tool_calls", ())
    ]
