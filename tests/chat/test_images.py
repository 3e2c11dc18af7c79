import base64
import io
from pathlib import Path

import openai
import pytest
import torch
from PIL import Image

from lightning_rollout import PolicyModule, RolloutDataModule, TransformersEngine, VLLMEngine
from lightning_rollout.chat.codec import Codec
from lightning_rollout.chat.images import load
from lightning_rollout.errors import InputError
from lightning_rollout.policy.logprobs import uses_trees
from tests import tiny
from tests.runs import fit
from tests.support.images import NAME, even_tokens, make_model, make_processor, picture
from tests.support.ranks import reports, torchrun
from tests.support.serving import serve

COLOURS = ["red", "blue"]


def cut_off(kind):
    Image.effect_noise((200, 200), 64).save(file := io.BytesIO(), kind)
    return file.getvalue()[:5000]


@pytest.fixture(scope="module")
def processor():
    return make_processor()


@pytest.fixture(scope="module")
def image_engine(processor):
    engine = TransformersEngine()
    engine.start(make_model(), 512, processor=processor)
    yield engine
    engine.close()


@pytest.mark.parametrize("trees", [True, False])
@pytest.mark.filterwarnings("ignore:.*trains on padded rows")
def test_the_gradient_is_that_of_the_processors_own_inputs(image_engine, processor, trees, monkeypatch):
    if not trees:
        monkeypatch.setattr("lightning_rollout.policy.prepare.enable_trees", lambda *_: "asked")
    pictures = [[picture("red")], [picture("blue")], [picture("green"), picture("red")], []]
    rows = [{"prompt": "What colour?", "images": images} for images in pictures]
    module, rollout = PolicyModule(make_model(), tokenizer=processor), {"reward_funcs": even_tokens}
    run = fit(image_engine, module, {"train": rows, "chat": True}, rollout | {"num_generations": 2}, max_steps=1)
    assert uses_trees(module.model) == trees and run.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-4
    plain, ((_, batch),) = make_model(), run.batches
    for group in batch.groups:
        images = [Image.open(io.BytesIO(file)) for file in group.prompt.columns["images"]]
        parts = [{"type": "image", "image": image} for image in images] + [{"type": "text", "text": "What colour?"}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = dict(processor.apply_chat_template([{"role": "user", "content": parts}], **options))
        prompt, _ = inputs.pop("input_ids"), inputs.pop("attention_mask")
        for episode in group.episodes:
            answer = torch.tensor([episode.token_ids])
            logits = plain(torch.cat([prompt, answer], dim=1), **inputs).logits[:, prompt.shape[1] - 1 : -1]
            (-episode.advantage * logits.log_softmax(-1).gather(2, answer[..., None]).sum()).backward()
    expected = tiny.flat_gradient(plain) / sum(episode.num_tokens for episode in run.episodes)
    assert tiny.relative_error(run.gradients[0], expected) < 1e-3
    assert sum(microbatch.vision["pixel_values"].shape[1] for microbatch in batch) == (4 if trees else 8)


def test_an_image_is_the_same_prompt_in_every_form_that_data_sets_use(processor):
    def encoded(prompt="Look.", **columns):
        data = RolloutDataModule([{"prompt": prompt} | columns])
        data.tokenize(Codec(processor, make_model()), 9999)
        ((found,),) = data.prompts["train"]
        return list(found.token_ids), [load(file).tobytes() for file in found.images.files]

    def chat(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "Look.", "image": None}]}]

    Path("red.png").write_bytes(red := picture("red"))
    url, (turned := Image.Exif())[0x0112] = "data:image/png;base64," + base64.b64encode(red).decode(), 6
    forms = [
        encoded(image="red.png"),
        encoded(image=Image.open("red.png")),
        encoded(image=picture("red", (30, 40), exif=turned)),
        encoded(images=[{"bytes": red, "path": "gone.png"}]),
        encoded([{"role": "user", "content": "<image>Look."}], images=[{"bytes": red}]),
        encoded(chat({"type": "image", "text": None}), image=red),
        encoded(chat({"type": "image", "image": "red.png"})),
        encoded(chat({"type": "image_url", "image_url": {"url": url}})),
    ]
    assert forms == [encoded(image=red)] * len(forms)
    for columns, message in [
        ({"image": "missing.png"}, "missing.png could not be read"),
        ({"image": b"text"}, "none of PNG"),
        ({"image": cut_off("JPEG")}, "is damaged"),
        ({"image": cut_off("PNG")}, "is damaged"),
        ({"image": picture("red", (8000, 5000))}, "the limit is"),
        ({"image": "https://example.com/a.png"}, "nothing is fetched"),
        ({"prompt": "<image><image>", "image": red}, "places for 2 images"),
        ({"prompt": chat({"type": "image"})}, "An image must be"),
    ]:
        with pytest.raises(InputError, match=f"row 1: .*{message}"):
            encoded(**columns)


def test_a_model_that_reads_no_images_refuses_them(transformers_engine):
    with pytest.raises(InputError, match=r"row 1: The chat has an image"):
        fit(transformers_engine, data={"train": [{"prompt": "w1", "image": picture("red")}]})


def test_to_such_a_model_an_image_column_without_pictures_is_just_a_column(transformers_engine):
    rows = [{"prompt": "w1", "image": value} for value in (7, "python:3.11", {"tag": "latest"}, [1, 2])]
    assert sorted(fit(transformers_engine, data={"train": rows}, max_steps=1).rows[0]) == [0, 1, 2, 3]


def test_images_come_through_the_endpoint_and_its_store(image_engine, processor):
    def agent(outside):
        damaged = {"url": "data:image/jpeg;base64," + base64.b64encode(cut_off("JPEG")).decode()}
        with pytest.raises(openai.BadRequestError, match="is damaged"):
            outside.chat([{"role": "user", "content": [{"type": "image_url", "image_url": damaged}]}])
        for run, colour in enumerate(COLOURS):
            url = "data:image/png;base64," + base64.b64encode(picture(colour)).decode()
            chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            first = outside.chat(chat)
            second = outside.chat([*chat, first.choices[0].message, {"role": "user", "content": "Sure?"}])
            outside.feedback([first.id, second.id], reward=run)
        outside.commit()

    run = serve(image_engine, agent, module=PolicyModule(make_model(), tokenizer=processor))
    assert run.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-4
    assert sum(microbatch.vision["pixel_values"].shape[1] for microbatch in run.batches[0][1]) == 2


def test_smolvlm_on_vllm_sees_the_images_and_follows_the_trainer(processor):
    rows = [{"prompt": "What colour is this? Answer in one word.", "image": picture(colour)} for colour in COLOURS]
    module = PolicyModule(NAME, learning_rate=1e-4, tokenizer=processor)
    data, rollout = {"train": rows, "prompts_per_step": 2}, {"reward_funcs": even_tokens, "max_completion_length": 4}
    run = fit(VLLMEngine(kv_cache_memory_bytes=1 << 28), module, data, rollout)
    for group in run.batches[0][1].groups:
        assert any(COLOURS[group.prompt.index] in episode.text.lower() for episode in group.episodes)
    assert max(metrics["sampling/sampling_logp_difference/max"] for metrics in run.metrics) < 0.02
    assert module.model.model.connector.modality_projection.proj.weight.grad.any()


def test_an_export_holds_the_processor_and_loads_by_its_name(processor):
    PolicyModule(make_model(), tokenizer=processor).save_pretrained("export")
    again = PolicyModule("export")
    assert type(again.model) is type(make_model()) and not again.tokenizer.image_processor.do_image_splitting


def test_ranks_with_and_without_an_image_stay_in_step():
    assert torchrun(Path(), "images") == 0
    found, _ = reports(Path(), "images")
    assert found["fsdp2"] == pytest.approx(found["ddp"], abs=1e-3) and found["ddp"][0] < 1e-4
