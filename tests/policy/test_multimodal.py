"""Checkpoints with a vision tower, given by name, on rows with images and without."""

from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from lightning_rollout import PolicyModule, TransformersEngine, token_logprobs
from lightning_rollout.engines.sizing import kv_token_bytes
from lightning_rollout.errors import InputError
from lightning_rollout.policy import image_layout, prepare, routing, towers
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.weights.export import Export, unwrap
from tests import families, tiny
from tests.runs import fit
from tests.support.images import noise
from tests.support.strategies import GAP
from tests.tiny import CPU

TEXT = {"train": tiny.make_rows(4), "chat": True, "prompts_per_step": 2}
PICTURES = TEXT | {"train": [row | {"image": noise(row["number"], (90, 60))} for row in TEXT["train"]]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return families.save("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="module")
def seeing_engine(source):
    module = PolicyModule(source)
    with closing(TransformersEngine()) as engine:
        engine.start(module.model, 128, processor=module.tokenizer)
        yield engine


def tower_of(module):
    named = module.model.named_parameters()
    return torch.cat([parameter.detach().flatten() for name, parameter in named if ".visual." in name])


@pytest.mark.parametrize("lora", [None, LoraConfig(r=2, target_modules="all-linear")])
def test_the_tower_trains_only_when_the_rows_have_images(source, seeing_engine, lora):
    module = PolicyModule(source, 1e-2, peft_config=lora)
    for data in (TEXT, PICTURES):
        before = tower_of(module)
        run = fit(seeing_engine, module, data)
        assert uses_trees(module.model) and max(metrics[GAP] for metrics in run.metrics) < 1e-4
        assert torch.equal(tower_of(module), before) == (data is TEXT)
        (optimizer,) = run.trainer.optimizers
        optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        assert {one for one in optimized if one.requires_grad} == set(
            optimizer.state
        )  # so DDP would wait for no gradient


def test_a_run_on_text_resumes_and_its_checkpoint_loads(source, seeing_engine):
    def module():
        return PolicyModule(source, 1e-2, peft_config=LoraConfig(r=2, target_modules="all-linear"))

    first = fit(seeing_engine, module(), TEXT, max_steps=1)
    first.trainer.save_checkpoint("a.ckpt")
    loaded = PolicyModule.load_from_checkpoint("a.ckpt")
    torch.testing.assert_close(loaded.state_dict(), first.module.state_dict(), atol=0, rtol=0)
    assert fit(seeing_engine, module(), TEXT, ckpt_path="a.ckpt").trainer.global_step == 2


@pytest.mark.parametrize(("first", "second"), [(TEXT, PICTURES), (PICTURES, TEXT)])
def test_a_checkpoint_resumes_whether_or_not_its_tower_trained(source, seeing_engine, first, second):
    fit(seeing_engine, PolicyModule(source, 1e-2), first, max_steps=1).trainer.save_checkpoint("a.ckpt")
    run = fit(seeing_engine, PolicyModule(source, 1e-2), second, ckpt_path="a.ckpt")
    embedding = run.module.model.get_input_embeddings().weight
    assert run.trainer.optimizers[0].state[embedding]["step"] == 2


def test_a_checkpoint_of_the_text_model_alone_opens_with_text_only(source):
    alone = PolicyModule(AutoModelForCausalLM.from_pretrained(source), 1e-2)
    with closing(TransformersEngine()) as engine:
        engine.start(alone.model, 128)
        fit(engine, alone, TEXT, max_steps=1).trainer.save_checkpoint("a.ckpt")
        with pytest.raises(InputError, match="Open it with `text_only=True`"):
            fit(engine, PolicyModule(source, 1e-2), TEXT, ckpt_path="a.ckpt")
        assert (
            fit(engine, PolicyModule(source, 1e-2, text_only=True), TEXT, ckpt_path="a.ckpt").trainer.global_step == 2
        )
    torch.testing.assert_close(PolicyModule.load_from_checkpoint("a.ckpt").state_dict(), alone.state_dict())
    with pytest.raises(InputError, match="cannot be loaded without its vision tower"):
        PolicyModule(families.save("qwen3_vl", Path("qwen3_vl")), text_only=True)


def test_a_frozen_towers_adapter_goes_with_the_base_so_that_vllm_can_serve_the_rest(source):
    model = PolicyModule(source, peft_config=LoraConfig(r=2, target_modules="all-linear")).model
    tiny.perturb(model)
    towers.freeze_unused(unwrap(model), sees_images=False)
    export = Export(model, CPU)
    assert not any("visual" in name for name in export.adapter.layers)
    base, merged = ({one.name: one.values for one in export.weights(torch.float32, flag)} for flag in (False, True))
    assert {name for name in base if not torch.equal(base[name], merged[name])} == {
        f"{name}.weight" for name in export.adapter.layers
    }


def test_a_workflows_images_train_the_tower(source, seeing_engine):
    async def workflow(row, generate):
        parts = [{"type": "image", "image": noise(0, (60, 60))}, {"type": "text", "text": row["prompt"]}]
        await generate([{"role": "user", "content": parts}])

    module = PolicyModule(source, 1e-2)
    before = tower_of(module)
    fit(seeing_engine, module, TEXT, {"workflow": workflow, "max_context_length": 128}, max_steps=1)
    assert not torch.equal(tower_of(module), before)


def test_without_its_processor_it_loads_for_text_and_refuses_images(seeing_engine):
    families.make_model("qwen3_5").save_pretrained("bare")
    families.make_tokenizer("qwen3_5").tokenizer.save_pretrained("bare")
    with pytest.warns(UserWarning, match="can read only text, since its processor could not be loaded"):
        module = PolicyModule("bare")
    assert fit(seeing_engine, module, TEXT, max_steps=1).metrics[0][GAP] < 1e-4
    with pytest.raises(InputError, match="no processor that reads images"):
        fit(seeing_engine, module, TEXT | {"train": [{"prompt": "w1", "image": "absent.png"}] * 2})


def test_a_template_that_only_the_tokenizer_has_is_used(source):
    processor = families.make_tokenizer("qwen3_5")
    processor.chat_template = None
    processor.save_pretrained("older")
    families.make_model("qwen3_5").save_pretrained("older")
    assert PolicyModule("older").tokenizer.chat_template == PolicyModule(source).tokenizer.chat_template


def test_what_the_user_froze_stays_frozen_and_a_tower_for_sound_never_trains():
    model = families.make_model("gemma4")
    model.model.audio_tower = torch.nn.Linear(2, 2)
    model.model.embed_vision.requires_grad_(False)
    for sees_images, trained in ((False, {"language_model"}), (True, {"language_model", "vision_tower"})):
        towers.freeze_unused(model, sees_images)
        assert {name.split(".")[1] for name, one in model.named_parameters() if one.requires_grad} == trained


def test_a_towers_layers_do_not_count_in_the_depth_of_experts():
    model = families.make_model(
        "gemma4", enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=8
    )
    assert list(routing.expert_layers(model)) == [0, 1, 2, 3]


def test_the_cache_is_sized_for_layers_whose_heads_differ():
    assert kv_token_bytes(families.make_model("gemma4").config, torch.bfloat16) == 2 * 2 * (32 + 64 + 32 + 64)


def test_images_need_a_probe_that_had_one():
    model = families.make_model("gemma3").eval()
    vision = families.make_vision("gemma3", model)
    assert prepare.enable_trees(model, CPU) is None
    with pytest.raises(InputError, match="must be given the model's `vision`"):
        token_logprobs(model, prepare.probe(model, CPU, vision))
    assert prepare.enable_trees(model, CPU, vision) is None
    assert image_layout.layout_of(model).both_ways is image_layout.BothWays.EVERYWHERE


@pytest.mark.parametrize(
    ("family", "lost", "part"),
    [("qwen2_5_vl", "rotary_positions", "positions"), ("gemma3", "image_blocks", "mask")],
)
def test_in_bf16_images_that_trees_would_get_wrong_get_padded_rows(family, lost, part, monkeypatch):
    if lost == "rotary_positions":
        monkeypatch.setattr(f"lightning_rollout.policy.logprobs.{lost}", lambda *given: given[-1].position_ids[None])
    else:
        monkeypatch.setattr(image_layout, lost, lambda *_: None)
    model = families.make_model(family, initializer_range=0.02).bfloat16().eval()
    assert prepare.enable_trees(model, CPU, families.make_vision(family, model)) == f"trees would change its {part}"
    assert not uses_trees(model)


def test_pure_mamba_is_told_why_it_gets_padded_rows():
    assert "does not pass keyword arguments" in prepare.enable_trees(tiny.make_model("mamba"), CPU)
