"""The base of a backend that runs in one process."""

import asyncio
from collections.abc import Generator, Iterator
from contextlib import closing

import torch
from torch import Tensor

from lightning_rollout.engines.protocols import Backend, Part
from lightning_rollout.engines.spec import ModelSpec, Result, Watch
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.policy.truncation import truncate_logits
from lightning_rollout.records import Request, Sampling
from lightning_rollout.weights.broadcast import Channel
from lightning_rollout.weights.export import Load
from lightning_rollout.weights.filling import drain
from lightning_rollout.weights.staging import WeightReceiver


class BaseBackend(Backend):
    """Subclass it to sample with code of your own: write `__init__`, `load` and `sample`.

    It receives the weights, ends each request at its stop token or its length, streams, and can be interrupted. A
    backend that batches requests overrides `generate` and `interrupt` in place of `sample`. One that gives its
    memory back to the trainer overrides `sleep` and `wake`.

    Args:
        spec: The model to build, without weights.

    Example::

        class Uncached(BaseBackend):
            def __init__(self, spec):
                super().__init__(spec)
                self.model = AutoModelForCausalLM.from_config(spec.config, dtype=spec.dtype).to(spec.device).eval()

            def load(self, weights):
                own = self.model.state_dict()
                for name, tensor in weights:
                    own[name].copy_(tensor)

            def sample(self, request):
                generator = torch.Generator().manual_seed(request.seed)
                ids = list(request.prompt_ids)
                while True:
                    logits = self.model(torch.tensor([ids], device=self.spec.device)).logits[0, -1]
                    token, logprob = draw_token(logits, request.sampling, generator)
                    yield token, logprob
                    ids.append(token)

        rollout = RolloutCallback("math", engine=make_engine(Uncached))
    """

    _receiver: WeightReceiver | Channel

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._turn = asyncio.Lock()  # one request at a time, so that only one holds memory
        self._is_interrupted: dict[int, bool] = {}  # by the keys of the unfinished requests

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Takes every weight under its Hugging Face name, with any LoRA adapter merged. A tied weight comes once."""
        raise NotImplementedError

    def sample(self, request: Request) -> Generator[tuple[int, float], None, None]:
        """Yields each token with its logprob under the distribution that it was drawn from, until it is closed."""
        raise NotImplementedError

    def destination(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """The contiguous tensor that a weight is received into. Return the model's own to save a copy."""
        return torch.empty(shape, dtype=dtype, device=self.spec.device)

    @property
    def dead(self) -> bool:
        return False  # it has no other process to lose

    async def listen(self) -> list[str]:
        self._receiver = self._staging = WeightReceiver(self.spec.device)
        return [self._staging.address]

    async def accept(self) -> None:
        self._staging.accept()

    async def join(self, host: str, port: int, first_rank: int, size: int, seconds: float) -> None:
        self._receiver = Channel.join(host, port, first_rank, size, seconds, self.spec.device)

    async def check(self) -> None:
        """That it answers is all there is to know."""

    async def serves_adapter(self) -> bool:
        return False

    async def load_weights(self, load: Load) -> None:
        with self._receiver.hanging_up_on_error(), torch.no_grad():
            weights = self._receiver.receive(self.destination)
            self.load(weights)
            drain(weights)  # the trainer waits until all have been taken

    async def sleep(self, level: int) -> None:
        """Keeps its memory."""

    async def wake(self, part: Part) -> None:
        """It has kept its memory."""

    async def generate(self, key: int, request: Request, watch: Watch | None) -> Result:
        if self.spec.record_routing:
            raise InputError("`replay_routing` needs a backend whose own `generate` returns the routed experts.")
        self._is_interrupted[key] = False
        try:
            async with self._turn:
                return await self._complete(key, request, watch)
        finally:
            del self._is_interrupted[key]

    async def interrupt(self, keys: list[int] | None) -> None:
        for key in self._is_interrupted:
            if keys is None or key in keys:
                self._is_interrupted[key] = True

    async def _complete(self, key: int, request: Request, watch: Watch | None) -> Result:
        token_ids: list[int] = []
        logprobs: list[float] = []
        with closing(self.sample(request)) as sampled:
            while not self._is_interrupted[key]:
                with torch.no_grad():
                    drawn = next(sampled, None)
                if drawn is None:
                    raise EngineError(
                        f"`sample` ended after {len(token_ids)} tokens, before a stop token or the length limit."
                    )
                token_ids.append(int(drawn[0]))
                logprobs.append(float(drawn[1]))
                if token_ids[-1] in request.sampling.stop_ids:
                    return Result(token_ids, logprobs, "stop")
                if len(token_ids) == request.sampling.max_tokens:
                    return Result(token_ids, logprobs, "length")
                if watch:
                    watch(token_ids[-1:])
                await asyncio.sleep(0)  # lets interrupts in, and signs of life out
        return Result(token_ids, logprobs, "abort")


def draw_token(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> tuple[int, float]:
    """Draws a token under a request's temperature, top-k and top-p, and returns it with its logprob.

    Args:
        logits: Of the next token, `[vocabulary]`.
        sampling: The request's.
        generator: On the CPU, seeded with the request's seed.

    Example::

        token, logprob = draw_token(output.logits[0, -1], request.sampling, generator)
    """
    logits = logits.float()
    if sampling.temperature == 0:
        logprobs = logits.log_softmax(dim=-1)
        token = int(logprobs.argmax())
    else:
        logprobs = truncate_logits(logits[None] / sampling.temperature, sampling)[0].log_softmax(dim=-1).cpu()
        token = int(torch.multinomial(logprobs.exp(), 1, generator=generator))
    return token, float(logprobs[token])
