"""Weights take a checkpoint's names and shapes as they go by."""

import pickle
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import Chunk, WeightConverter

from lightning_rollout.errors import EngineError
from lightning_rollout.weights import files
from lightning_rollout.weights.architecture import architecture
from lightning_rollout.weights.names import CheckpointNames
from tests import families, tiny


def names_of(model, conversions=None):
    return CheckpointNames(*architecture(model, torch.float32), conversions)


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "nemotron_h", "qwen2_5_vl"])
def test_a_stream_becomes_what_transformers_saves(family):
    model = families.make_model(family, tie_word_embeddings=False)
    model.save_pretrained("saved")
    names = pickle.loads(pickle.dumps(names_of(model)))
    converted = dict(names.convert(model.state_dict().items()))
    torch.testing.assert_close(converted, load_file("saved/model.safetensors"), atol=0, rtol=0)
    described = [(name, weight.shape, weight.dtype) for name, weight in model.state_dict().items()]
    assert names.contents(described) == [(key, weight.shape, weight.dtype) for key, weight in converted.items()]


def test_a_vision_tower_has_the_prefix_that_it_is_published_with():
    keys = names_of(families.make_model("gemma3")).keys
    assert keys["model.vision_tower.post_layernorm.bias"] == "vision_tower.vision_model.post_layernorm.bias"


def test_a_weight_that_is_only_renamed_is_not_copied_and_none_is_kept():
    model = families.make_model("mixtral")
    sent = []

    def copies():
        for name, weight in model.state_dict().items():
            sent.append(weakref.ref(copy := weight.clone()))
            yield name, copy

    for key, weight in names_of(model).convert(copies()):
        assert sum(one() is not None for one in sent) <= 2
        assert ".experts." in key or weight is sent[-1]()


def test_weights_that_share_a_checkpoints_tensor_wait_for_each_other():
    model = tiny.make_model()
    names = names_of(model, [WeightConverter("both.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(0)])])
    weights = model.state_dict()
    mlp = model.model.layers[1].mlp
    both = dict(names.convert(reversed(weights.items())))["model.layers.1.mlp.both.weight"]
    assert torch.equal(both, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
    del weights["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(EngineError, match=r"layers\.1\.mlp\.up_proj"):
        list(names.convert(weights.items()))


def test_a_large_model_is_written_a_file_at_a_time(monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", 40_000)
    model = tiny.make_model(tie_word_embeddings=False)
    model.config.save_pretrained("saved")
    sent = []

    def copies():
        for name, weight in model.state_dict().items():
            assert sum(one().nbytes for one in sent if one() is not None) <= files.FILE_BYTES
            sent.append(weakref.ref(copy := weight.clone()))
            yield name, copy

    files.write_weights(copies(), Path("saved"))
    assert len(list(Path("saved").glob("model-*.safetensors"))) > 5
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("saved").state_dict(), model.state_dict())
