"""Weights on their way into vLLM's model, and the search for those that it does not take."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from lightning_rollout import VLLMEngine
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.engines.vllm.worker import StagingWorkerExtension
from lightning_rollout.errors import EngineError
from lightning_rollout.records import Sampling
from lightning_rollout.weights.architecture import architecture
from lightning_rollout.weights.export import Export
from lightning_rollout.weights.staging import WeightSender
from tests import families, tiny

FAULTY = "model.layers.1.mlp.up_proj.weight"


def through_its_loader(parameter, weight):
    getattr(parameter, "weight_loader", default_weight_loader)(parameter, weight)


def sync_with(load_faulty, **changes):
    """Our worker extension around vLLM's own reload by layers, of a model that loads one weight in that way."""
    model = tiny.make_model(seed=1, tie_word_embeddings=False, **changes).requires_grad_(False)
    trained = tiny.make_model(tie_word_embeddings=False, **changes)

    def load_weights(weights):
        parameters = dict(model.named_parameters())
        for name, weight in weights:
            (load_faulty if name == FAULTY else through_its_loader)(parameters[name], weight)
        return set(parameters)

    def reload_weights(weights_iterator):
        reload.initialize_layerwise_reload(model)
        model.load_weights(weights_iterator)
        reload.finalize_layerwise_reload(model, worker.model_config)

    model.load_weights = load_weights
    reload.record_metadata_for_reloading(model)
    worker = StagingWorkerExtension()
    worker.device = tiny.CPU
    worker.model_config = SimpleNamespace(quantization=None)
    worker.get_model = lambda: model
    worker.reload_weights = reload_weights
    address = worker.rollout_listen(pickle.dumps(VLLMNames(*architecture(trained, torch.float32))))
    with closing(WeightSender(address, tiny.CPU, 20_000)) as sender, ThreadPoolExecutor(1) as trainer:
        worker.rollout_accept()
        trainer.submit(sender.send, Export(trained, tiny.CPU).weights(torch.float32))
        worker.rollout_load_weights()
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), atol=0, rtol=0)


def test_a_loader_that_takes_every_weight_passes():
    sync_with(through_its_loader)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_weight_that_is_reported_as_loaded_and_was_not_taken_is_named(has_bias):
    """`copy_` is how vLLM loses gpt-oss's experts. With a bias the layer loads in part, so vLLM makes it anew."""
    with pytest.raises(EngineError, match=rf"did not take its weights \['{FAULTY}'\]"):
        sync_with(torch.Tensor.copy_, mlp_bias=has_bias)


def test_vllm_follows_gpt_oss():
    """Its loader loses stacked experts, and in vLLM 0.32 the sinks. `make families` has the other families."""
    model = families.make_model("gpt_oss", num_experts_per_tok=4).to(tiny.DEVICE).eval()  # or rounding flips choices
    with closing(VLLMEngine(dtype="bfloat16", kv_cache_memory_bytes=1 << 26)) as engine:
        engine.start(model, max_model_len=64)
        for version in range(2):
            tiny.wake(engine, model, version)
            completions = tiny.generate(engine, [[tiny.BOS, 9], list(range(40))] * 2, Sampling(16))
            assert tiny.logprob_gap(model, completions) < 0.1
            tiny.perturb(model, 0.05)
            assert tiny.logprob_gap(model, completions) > 0.25
