"""What patches/vllm.py assumes of the installed vLLM. test_vllm_wheel.py reads the newest one for the same names."""

import inspect
from types import SimpleNamespace

import torch
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import inplace

from lightning_rollout.patches import vllm as patches
from tests.support.vllm_wheel import text


def test_the_adapter_manager_is_the_one_that_the_worker_asks():
    worker_manager = object.__new__(WorkerLoRAManager)
    worker_manager._adapter_manager = SimpleNamespace(list_adapters=lambda: {7: None})
    assert worker_manager.list_adapters() == set(patches.adapter_manager(worker_manager).list_adapters()) == {7}


def test_a_reload_goes_through_the_models_load_weights():
    class Model(torch.nn.Module):
        def load_weights(self, weights):
            return "own"

    assert "model.load_weights(weights_iterator)" in inspect.getsource(inplace)
    model = Model()
    with patches.replacing_load_weights(model, lambda weights: "ours"):
        assert model.load_weights([]) == "ours"
    assert model.load_weights([]) == "own"


def test_a_head_that_has_weights_is_packed_again(monkeypatch):
    """tests/engines compares a running engine's logprobs after a reload, for a tied head and for experts."""

    def make_head(rows):
        head = object.__new__(ParallelLMHead)
        torch.nn.Module.__init__(head)
        head.weight = torch.zeros(rows, 2)
        head.quant_method = UnquantizedEmbeddingMethod()
        return head

    packed = []
    monkeypatch.setattr(UnquantizedEmbeddingMethod, "process_weights_after_loading", lambda _, one: packed.append(one))
    heads = torch.nn.ModuleList([make_head(4), make_head(0)])
    patches.repack_for_cpu_kernels(heads)
    assert packed == [heads[0]]
    assert '"w13_weight"' in inspect.getsource(UnquantizedFusedMoEMethod)


def test_mamba2_gets_its_convolution_unpacked_again():
    mixer = torch.nn.Module()
    mixer.conv_weights = torch.zeros(2)
    mixer.conv1d = SimpleNamespace(_cpu_unpacked_conv_weight=torch.ones(2))
    patches.repack_for_cpu_kernels(mixer)
    assert mixer.conv_weights.all()
    assert "layer._cpu_unpacked_conv_weight = unpacked" in inspect.getsource(utils)


def test_sinks_stay_in_place_and_other_weights_are_made_anew():
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.sinks = torch.nn.Parameter(torch.zeros(2))
    reload.record_metadata_for_reloading(layer)
    patches.load_sinks_in_place()
    reload.initialize_layerwise_reload(layer)
    assert layer.weight.is_meta and not layer.sinks.is_meta
    seen = []
    with patches.watching_new_weights(seen.append):
        layer.weight.weight_loader(layer.weight, torch.ones(2, 2))
    assert [weight.shape for weight in seen] == [(2, 2)] and layer.weight.sum() == 4


def test_the_newest_vllm_flags_the_weights_that_have_padding():
    assert ".fill_on_reload = True" in text("vllm.model_executor.layers.fused_moe.routed_experts")
    assert patches.has_padding(SimpleNamespace(fill_on_reload=True)) and not patches.has_padding(torch.ones(1))
