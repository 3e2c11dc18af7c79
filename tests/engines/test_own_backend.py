"""A backend of the user's own."""

import asyncio
import json
import threading
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch

from lightning_rollout import RayEngine, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.engines import BaseBackend, make_engine
from lightning_rollout.errors import EngineError, InputError, LogprobGapError
from lightning_rollout.records import Request, Sampling
from tests import tiny
from tests.runs import fit
from tests.support.backends import documented_backend, documented_program

PROMPTS = [[tiny.BOS, *range(2, length)] for length in (4, 20)]
MyBackend = documented_backend()


@pytest.fixture(scope="module")
def own_engine():
    class Limited(MyBackend):
        def __init__(self, spec, most_tokens):
            super().__init__(spec)
            self.most_tokens = most_tokens

        def sample(self, request):
            yield from islice(super().sample(request), self.most_tokens)

    with closing(make_engine(partial(Limited, most_tokens=200), buffer_bytes=20_000)) as engine:
        engine.start(tiny.make_model(), 256)
        yield engine


def test_the_docs_program_trains_with_its_backend_and_passes_the_logprob_check(model_folder):
    for file in ("train.jsonl", "test.jsonl"):
        Path(file).write_text(json.dumps([{"question": word, "answer": "1"} for word in tiny.WORDS[:3]]))
    code = documented_program().replace("Qwen/Qwen2.5-0.5B-Instruct", str(model_folder))
    code = code.replace("max_steps=200", "max_steps=2, devices=1, accelerator='cpu'").replace("=512", "=8")
    names = {}
    exec(code, names)
    metrics = names["model"].trainer.callback_metrics
    assert names["rollout"].engine.name == "MyBackend" and "val/reward" in metrics
    assert metrics["sampling/sampling_logp_difference/mean"] < 1e-4


def test_a_backend_that_ignores_the_weights_is_stopped():
    class Deaf(MyBackend):
        def load(self, weights):
            pass

    with pytest.raises(LogprobGapError, match="does not hold the trainer's weights"):
        fit(make_engine(Deaf, buffer_bytes=20_000))


@pytest.mark.parametrize("sampling", [Sampling(8, 0.6), Sampling(8, 1.4, top_p=0.9, top_k=6)])
def test_its_logprobs_follow_the_trainers_weights(own_engine, sampling):
    model = tiny.make_model()
    for version in range(2):
        tiny.perturb(model)
        tiny.wake(own_engine, model, version)
        samples = [Sample([completion], 0.0) for completion in tiny.generate(own_engine, PROMPTS, sampling)]
        own_engine.sleep()
        (microbatch,) = pack(samples, sampling, 1.0, 4096)
        torch.testing.assert_close(token_logprobs(model, microbatch), microbatch.sampling_logprobs, atol=1e-3, rtol=0)


def test_a_request_ends_at_its_length_or_its_stop_token(own_engine):
    model = tiny.make_model()
    tiny.wake(own_engine, model)
    (free,) = tiny.generate(own_engine, PROMPTS[:1], Sampling(12, temperature=0))
    expected = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    assert (free.token_ids, free.finish_reason) == (expected[0, len(PROMPTS[0]) :].tolist(), "length")
    stop = free.token_ids[3]
    (stopped,) = tiny.generate(own_engine, PROMPTS[:1], Sampling(12, temperature=0, stop_ids=(stop,)))
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[: free.token_ids.index(stop) + 1], "stop")


def test_it_streams_and_an_interrupt_ends_running_and_waiting_requests(own_engine):
    def watch(tokens):
        shown.extend(tokens)
        own_engine.interrupt()

    async def generate():
        return await asyncio.gather(*(own_engine.generate(Request([2], Sampling(200), seed), watch) for seed in (0, 1)))

    shown = []
    tiny.wake(own_engine, tiny.make_model())
    running, waiting = asyncio.run(generate())
    assert (running.finish_reason, waiting.finish_reason, waiting.token_ids) == ("abort", "abort", [])
    assert shown and shown == running.token_ids[: len(shown)]


def test_a_sample_that_ends_by_itself_is_an_error(own_engine):
    tiny.wake(own_engine, tiny.make_model())
    with pytest.raises(EngineError, match="`sample` ended after 200 tokens"):
        tiny.generate(own_engine, PROMPTS[:1], Sampling(201))


class OnlyLoads(BaseBackend):
    def load(self, weights):
        pass


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (dict, "a subclass of BaseBackend"),
        ("sglang", "a subclass of BaseBackend"),
        (BaseBackend, "needs a `load` method"),
        (OnlyLoads, "OnlyLoads needs a `sample`"),
        (partial(MyBackend, lock=threading.Lock()), "cannot be sent to the engine's process"),
    ],
)
def test_a_backend_that_cannot_work_is_refused_at_once(backend, message):
    with pytest.raises(InputError, match=message):
        make_engine(backend)
    with pytest.raises(InputError, match=message):
        RayEngine(backend=backend)
