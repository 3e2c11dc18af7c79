"""What all kinds of engine share: their settings, and the rule for a hang."""

import asyncio
import time
from functools import partial

import pytest
import torch

from lightning_rollout import RayEngine, RemoteEngine, TransformersEngine, VLLMEngine
from lightning_rollout.engines import make_engine
from lightning_rollout.engines.health import await_answer
from lightning_rollout.errors import InputError

KINDS = [TransformersEngine, VLLMEngine, RayEngine, partial(RemoteEngine, "http://127.0.0.1:1")]
WRONG = {"dtype": "int8", "buffer_bytes": 0, "max_restarts": -1, "health_timeout": 0, "start_timeout": "long"}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_checks_and_keeps_the_shared_settings(kind):
    for name, value in WRONG.items():
        with pytest.raises(InputError, match=f"`{name}`"):
            kind(**{name: value})
    assert kind().weight_dtype(torch.float16) == torch.float16
    assert kind(dtype="bfloat16").weight_dtype(torch.float16) == torch.bfloat16


def test_colocated_engines_count_by_ranks_and_dedicated_ones_by_replicas():
    colocated = make_engine("vllm", tensor_parallel_size=2)
    dedicated = make_engine("ray", replicas=3, tensor_parallel_size=2, max_model_len=99)
    assert (colocated.count(8), colocated.team_size, colocated.overlaps_training) == (4, 2, False)
    assert (dedicated.count(5), dedicated.team_size, dedicated.overlaps_training) == (3, 2, True)
    assert dedicated.max_model_len == 99


def test_an_engine_is_returned_as_it_is_and_takes_no_more_options():
    engine = TransformersEngine()
    assert make_engine(engine) is engine
    with pytest.raises(InputError, match="dtype"):
        make_engine(engine, dtype="bfloat16")


def test_vllm_never_sleeps_on_gpus_of_its_own():
    options = VLLMEngine().backend_options(torch.device("cuda:0"))
    assert (options["enable_sleep_mode"], options["gpu_memory_utilization"]) == (False, 0.85)


def test_silence_is_a_hang_but_a_suspended_watcher_is_not():
    async def answer_after_a_suspension():
        time.sleep(1)  # the watcher's loop stands still too
        await asyncio.sleep(0.05)

    asyncio.run(await_answer(answer_after_a_suspension(), 0.6))
    with pytest.raises(TimeoutError):
        asyncio.run(await_answer(asyncio.sleep(60), 0.3))
