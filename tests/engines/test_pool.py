"""Routing, limits and retries, over one real engine that stands behind several members."""

import asyncio
from collections import Counter

import lightning as L
import pytest

from lightning_rollout.engines.pool import Pool
from lightning_rollout.errors import EngineError, PassingError
from lightning_rollout.records import Request, Sampling
from lightning_rollout.utils import retries
from tests import tiny
from tests.runs import fit

REQUEST = Request([2, 3], Sampling(3), 0)


@pytest.fixture
def awake(transformers_engine, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_DELAY", 0.001)
    tiny.wake(transformers_engine, tiny.make_model())
    return transformers_engine


def with_pool(engine, size, use):
    async def main():
        (pool := Pool()).add(dict.fromkeys(range(size), engine))
        await pool.resume(range(size))
        return await use(pool), pool.metrics()

    return asyncio.run(main())


def test_a_route_keeps_its_engine_and_a_new_one_gets_the_least_loaded(awake):
    async def use(pool):
        first = await asyncio.gather(*(pool.generate(REQUEST, route=route) for route in "aaaabcd"))
        crowd = await asyncio.gather(*(pool.generate(REQUEST, route="b") for _ in range(200)))
        return [one.engine for one in first], Counter(one.engine for one in crowd[:60]), {one.engine for one in crowd}

    (first, some, all_of_them), metrics = with_pool(awake, 3, use)
    assert (first, some) == ([0, 0, 0, 0, 1, 2, 1], {1: 60}) and len(all_of_them) > 1
    assert sum(one["requests"] for one in metrics.values()) == 207
    assert 0 < metrics[0]["latency_mean"] <= metrics[0]["latency_p99"] and metrics[0]["version"] == 0


@pytest.mark.parametrize(
    ("error", "failures", "attempts"), [(PassingError, 2, 3), (PassingError, 99, 6), (EngineError, 1, 1)]
)
def test_only_errors_that_can_pass_are_retried_and_not_for_ever(awake, monkeypatch, error, failures, attempts):
    async def flaky(*args):
        if next(left, None) is not None:
            raise error("injected")
        return await generate(*args)

    generate, left = awake.generate, iter(range(failures))
    monkeypatch.setattr(awake, "generate", flaky)
    (result,), metrics = with_pool(
        awake, 1, lambda pool: asyncio.gather(pool.generate(REQUEST), return_exceptions=True)
    )
    assert (metrics[0]["attempts"], isinstance(result, error)) == (attempts, failures >= attempts)


def test_training_and_evaluation_have_limits_that_change_during_a_run(transformers_engine, monkeypatch):
    async def counted(request, watch):
        key = (step[0], "val" if request.sampling.temperature == 0 else "train")
        running[key] += 1
        most[key] = max(most[key], running[key])
        try:
            return await generate(request, watch)
        finally:
            running[key] -= 1

    class Shift(L.Callback):
        def on_validation_end(self, trainer, module):
            step[0] = trainer.global_step
            trainer.callbacks[0].max_requests, trainer.callbacks[0].val_max_requests = 2, 5

    generate, running, most, step = transformers_engine.generate, Counter(), Counter(), [0]
    monkeypatch.setattr(transformers_engine, "generate", counted)
    limits, options = {"max_requests": 6, "val_max_requests": 1}, {"val_check_interval": 1, "num_sanity_val_steps": 0}
    fit(transformers_engine, data={"val": tiny.make_rows(8)}, rollout=limits, callbacks=[Shift()], **options)
    assert most == {(0, "train"): 6, (0, "val"): 1, (1, "train"): 2, (1, "val"): 5}
