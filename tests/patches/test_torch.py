"""What patches/torch.py assumes."""

from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import lr_scheduler

from lightning_rollout.patches import torch as patches


@pytest.fixture
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def fsdp(module):
    with pytest.warns(UserWarning, match="NO_SHARD"):
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)


def test_each_wrapper_shows_its_module(one_rank):
    for wrap, name in zip((torch.compile, fsdp, checkpoint_wrapper), patches.WRAPPED_AS, strict=True):
        inner = nn.Linear(2, 3)
        wrapper = wrap(inner)
        assert patches.wrapped_module(wrapper) is inner
        assert dict(wrapper.named_children()) == {name: inner}
    assert patches.wrapped_module(nn.Sequential(inner)) is None


def test_fsdp_tells_its_parameters_shapes_and_places(one_rank):
    """tests/strategies has them split between two ranks."""
    inner = nn.Linear(2, 3)
    wrapper = fsdp(inner)
    found = [(id(parameter), shape, start) for parameter, shape, start in patches.fsdp_parameters(wrapper)]
    assert found == [(id(inner.weight), (3, 2), 0), (id(inner.bias), (3,), 0)]
    assert not patches.fsdp_splits(wrapper)
    assert list(patches.fsdp_parameters(fsdp(nn.ReLU()))) == []


def test_a_modules_own_tables():
    module = nn.Linear(2, 3, bias=False)
    module.register_buffer("saved", torch.zeros(1))
    module.register_buffer("computed", torch.zeros(1), persistent=False)
    child = nn.ReLU()
    patches.own_modules(module)["child"] = child
    assert module.child is child
    assert patches.own_parameters(module) == {"weight": module.weight, "bias": None}
    assert [patches.is_persistent(module, name) for name in patches.own_buffers(module)] == [True, False]


def test_a_parents_conversion_is_noticed_first():
    class Late(patches.NoticesConversion):
        def before_conversion(self):
            self.layer = nn.Linear(1, 1)

    assert nn.Sequential(Late()).to(torch.float64)[0].layer.weight.dtype == torch.float64


@pytest.mark.parametrize("combine", [lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler])
def test_schedulers_within_others_and_their_last_rates(combine):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=3)
    inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.LinearLR(optimizer)]
    options = {"milestones": [5]} if combine is lr_scheduler.SequentialLR else {}
    assert patches.inner_schedulers(combine(optimizer=optimizer, schedulers=inner, **options)) == inner
    assert patches.inner_schedulers(inner[0]) == []
    assert vars(inner[0])[patches.LAST_RATES] == inner[0].get_last_lr()


@pytest.mark.filterwarnings("ignore")
def test_an_operator_without_a_backward_pass_is_told_by_its_node():
    library = torch.library.Library("rollout_contract", "FRAGMENT")
    library.define("double(Tensor values) -> Tensor")
    library.impl("double", lambda values: values.detach() * 2, "CPU")
    values = torch.ones(1, requires_grad=True)
    assert patches.stands_for_no_backward(torch.ops.rollout_contract.double(values).grad_fn)
    assert not patches.stands_for_no_backward((values * 2).grad_fn)


def test_dynamo_compiles_for_each_float_up_to_the_limit():
    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs = []
    scaled = torch.compile(lambda values, factor: values * factor, backend=backend, fullgraph=True)
    with patches.dynamo_settings(recompile_limit=10, specialize_float=True):
        for number in range(10):
            scaled(torch.ones(2), number + 0.5)
        with pytest.raises(Exception, match=r"recompile|fullgraph"):
            scaled(torch.ones(2), 99.5)
    assert len(graphs) == 10


def test_a_failed_compilation_raises_the_error_that_we_catch():
    with pytest.raises(patches.compile_error(), match="ZeroDivisionError"):
        torch.compile(lambda values: values + 1, backend=lambda *_: 1 / 0)(torch.ones(1))


def test_the_allocator_reads_the_settings():
    with pytest.raises((RuntimeError, ValueError), match=r"True.*False"):
        patches.set_allocator_settings("expandable_segments:Perhaps")


def test_bf16_is_as_the_kernel_reports_it():
    assert patches.cpu_has_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())


def test_a_gloo_group_listens_on_the_address_that_it_is_given():
    def listening():
        return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}

    before = listening()
    group = patches.gloo_group(distributed.HashStore(), 0, 1, "127.0.0.2", timedelta(seconds=7))
    assert {address.ip for address in listening() - before} == {"127.0.0.2"}
    assert group.options._timeout == timedelta(seconds=7)
    assert not distributed.is_initialized()
