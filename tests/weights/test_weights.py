import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from lightning_rollout.weights.export import Export
from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.staging import WeightReceiver, WeightSender
from tests import tiny
from tests.tiny import CPU

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8])
SHAPES = st.lists(st.integers(0, 24), max_size=3)


def transfer(syncs, buffer_bytes, pause=0.0):
    def destination(name, shape, dtype):
        time.sleep(pause)
        return torch.empty(shape, dtype=dtype)

    def receive():
        with receiver.hanging_up_on_error():
            return [dict(receiver.receive(destination)) for _ in syncs]

    receiver = WeightReceiver(CPU)
    with ThreadPoolExecutor(1) as pool, closing(WeightSender(receiver.address, CPU, buffer_bytes)) as sender:
        receiver.accept()
        received = pool.submit(receive)
        for weights in syncs:
            sender.send(Shard.whole(*weight) for weight in weights)
        return received.result()


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.lists(st.tuples(SHAPES, DTYPES), max_size=6), min_size=1, max_size=3), st.integers(1, 4096))
def test_any_tensors_arrive_bit_for_bit_through_any_buffer(layouts, buffer_bytes):
    torch.manual_seed(0)
    syncs = [
        [(str(place), (torch.rand(shape) * 99).transpose(0, -1), dtype) for place, (shape, dtype) in enumerate(layout)]
        for layout in layouts
    ]
    for weights, received in zip(syncs, transfer(syncs, buffer_bytes), strict=True):
        torch.testing.assert_close(received, {name: one.to(dtype) for name, one, dtype in weights}, atol=0, rtol=0)


def test_a_buffer_is_not_refilled_under_a_slow_receiver():
    weights = [(str(place), torch.full((64,), float(place)), torch.float32) for place in range(12)]
    (received,) = transfer([weights], buffer_bytes=256, pause=0.02)
    assert [tensor.unique().item() for tensor in received.values()] == list(range(12))


def test_fifty_syncs_open_and_map_nothing_new(engine):
    def mapped(process, name):
        return sum(name in region.path for region in process.memory_maps(grouped=False))

    def held():
        processes = [psutil.Process(), *psutil.Process(engine.process.pid).children(recursive=True)]
        return [
            (process.num_fds(), mapped(process, "rollout-staging"), mapped(process, "/dev/shm/"))
            for process in processes
        ]

    model = tiny.make_model()
    tiny.wake(engine, model)
    before = held()
    for version in range(50):
        engine.sleep()
        tiny.wake(engine, model, version)
    assert held() == before
    assert sum(mappings for _, mappings, _ in before[1:]) == (tiny.DEVICE == "cpu")


def exported(model):
    return {shard.name: shard.values.clone() for shard in Export(model, CPU).weights(torch.float32)}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_plain_compiled_and_lora_models_export_the_same_names(kind):
    names = list(exported(tiny.make_model(kind)))
    lora = get_peft_model(tiny.make_model(kind), LoraConfig(fan_in_fan_out=kind == "gpt2", init_lora_weights=False))
    assert list(exported(torch.compile(tiny.make_model(kind)))) == list(exported(torch.compile(lora))) == names
    assert "lm_head.weight" not in names
    torch.testing.assert_close(exported(lora), exported(lora.merge_and_unload()))


def test_the_lora_base_is_bit_identical_after_1000_exports():
    model = get_peft_model(tiny.make_model().bfloat16(), LoraConfig(init_lora_weights=False))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for _ in range(1000):
        list(Export(model, CPU).weights(torch.bfloat16))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_persistent_buffers_are_exported_in_their_own_type():
    model = tiny.make_model()
    model.register_buffer("router_bias", torch.ones(3))
    dtypes = {shard.name: shard.dtype for shard in Export(model, CPU).weights(torch.bfloat16)}
    assert dtypes.pop("router_bias") == torch.float32
    assert set(dtypes.values()) == {torch.bfloat16}
    assert not any("inv_freq" in name for name in dtypes)
