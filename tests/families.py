"""A small random model of each family that people train, with the architecture that its checkpoints are published in.

The GPU checks share them, so they need no pytest. vLLM takes their sizes too.
"""

from copy import deepcopy
from dataclasses import replace

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from lightning_rollout import PolicyGradient, token_logprobs
from lightning_rollout.chat.images import Vision, load
from lightning_rollout.data.packing import pack
from lightning_rollout.records import Sampling
from tests import tiny
from tests.support.images import noise

IMAGE_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IMAGE_TOKENS += ["<|video|>", "<|audio_start|>", "<|audio_end|>", "<|audio|>"]
START, END, IMAGE, VIDEO, GEMMA_VIDEO, AUDIO_START, AUDIO_END, AUDIO = range(tiny.VOCABULARY, tiny.VOCABULARY + 8)
_TEMPLATE = (
    "<s> {% for message in messages %}<{{ message.role }}> {% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE {% endif %}"
    "{% endfor %}{% endif %} </s> {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_UNTIED = {"tie_word_embeddings": False}  # as they are published, and vLLM knows them no other way
_SHARED_EXPERTS = _UNTIED | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT_ATTENTION = {  # vLLM's kernels take only the published sizes
    "head_dim": ...,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_INTERLEAVED = _ROPE | {"mrope_interleaved": True}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_GEMMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}

# By model type: the settings of its text model, beside those of `tiny.make_model`.
TEXT = {
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_5": _DELTA_NET
    | {"rope_parameters": _INTERLEAVED | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
    "qwen3_next": _DELTA_NET | _UNTIED,
    "gpt_oss": _UNTIED | {"head_dim": 64},
    "gemma3": {"query_pre_attn_scalar": 32},
    "gemma4": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "global_head_dim": 64,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": tiny.VOCABULARY + len(IMAGE_TOKENS),
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 30.0,
        "pad_token_id": 2,
    },
    "qwen2_5_vl": {"head_dim": ..., "rope_parameters": _ROPE | {"mrope_section": [4, 6, 6]}},
    "qwen3_vl": {"rope_parameters": _INTERLEAVED | {"mrope_section": [6, 5, 5]}},
    "deepseek_v3": _SHARED_EXPERTS | _LATENT_ATTENTION | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": _SHARED_EXPERTS,
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"head_dim": ..., "conv_dim": 64, "block_dim": 64},
    "nemotron_h": _UNTIED | {"mamba_head_dim": 32, "ssm_state_size": 32},
}
# For those that read images: the settings of the whole.
VISION = {
    "qwen3_5": _QWEN_TOKENS | {"vision_config": _QWEN3_TOWER},
    "gemma3": {
        "vision_config": _GEMMA_TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "boi_token_index": START,
        "eoi_token_index": END,
        "image_token_index": IMAGE,
    },
    "gemma4": {
        "vision_config": _GEMMA_TOWER
        | {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "position_embedding_size": 256}
        | {"default_output_length": 70},
        "boi_token_id": START,
        "eoi_token_id": END,
        "image_token_id": IMAGE,
        "video_token_id": GEMMA_VIDEO,
        "boa_token_id": AUDIO_START,
        "eoa_token_index": AUDIO_END,
        "audio_token_id": AUDIO,
    },
    "qwen2_5_vl": _QWEN_TOKENS | {"vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [1]}},
    "qwen3_vl": _QWEN_TOKENS | {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0]}},
}
FAMILIES = list(TEXT)


def make_model(family, seed=0, **changes):
    """`changes` are to the settings of the text model."""
    settings = deepcopy(TEXT[family]) | changes
    if family not in VISION:
        return tiny.make_model(family, seed, **settings)
    vocabulary = {"vocab_size": tiny.VOCABULARY + len(IMAGE_TOKENS)}
    text = tiny.make_config(f"{family}_text", **vocabulary | settings)
    tied = text.tie_word_embeddings
    config = AutoConfig.for_model(family, text_config=text, tie_word_embeddings=tied, **deepcopy(VISION[family]))
    model = tiny.initialise(AutoModelForImageTextToText, config, seed)
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts at zero, which would hide the pixels
            torch.nn.init.normal_(parameter, std=0.15)
    return model


def make_tokenizer(family):
    """For a family that reads images, the processor that holds it."""
    if family not in VISION:
        return tiny.make_tokenizer()
    tokenizer = tiny.make_tokenizer(tiny.WORDS + IMAGE_TOKENS, template=None, unk_token="<unk>", **_token_names(family))
    if family == "qwen3_5":  # whose tokenizer is always loaded as a BPE, which keeps only added tokens whole
        tokenizer.add_tokens(tiny.SPECIAL[2:] + tiny.WORDS)
    if family == "gemma3":
        pixels = transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56})
        processor = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=16)
        placeholder = "<|vision_start|>"
    elif family == "gemma4":
        pixels = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
        sound = transformers.Gemma4AudioFeatureExtractor()
        frames = transformers.Gemma4VideoProcessor(patch_size=4)
        processor = transformers.Gemma4Processor(sound, pixels, tokenizer, frames, image_seq_length=70)
        placeholder = "<|image_pad|>"
    else:
        processor = _qwen_processor(family, tokenizer)
        placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    processor.chat_template = tokenizer.chat_template = _TEMPLATE.replace("IMAGE", placeholder)
    return processor


def save(family, folder, **changes):
    make_model(family, **changes).save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    return folder


def make_vision(family, model):
    return Vision(make_tokenizer(family), model.config) if family in VISION else None


def make_samples(vision, seed=0):
    """`tiny.make_samples`. With `vision`, its prompts have two images of other shapes, one image, and none."""
    samples = tiny.make_samples(seed, prompts=3 if vision else 2, longest=60)
    if vision is None:
        return samples
    prompts = list(dict.fromkeys(tuple(sample.turns[0].prompt_ids) for sample in samples))
    files = dict(zip(prompts, ([noise(1, (150, 70)), noise(2, (60, 130))], [noise(3, (90, 90))], []), strict=True))
    for sample in samples:
        (turn,) = sample.turns
        shown = files[tuple(turn.prompt_ids)]
        ids = list(turn.prompt_ids)
        for place in (len(ids) - 1, 2)[: len(shown)]:
            ids.insert(place, vision.placeholder_id)
        prompt_ids, images = vision.expand(ids, shown)
        sample.turns[0] = replace(turn, prompt_ids=prompt_ids, images=images)
    return samples


def row_logits(model, turn, vision):
    """For its sampled tokens, from the model's own forward pass on that row alone and the processor's own output."""
    ids = torch.tensor([[*turn.prompt_ids, *turn.token_ids[:-1]]])
    inputs = {"input_ids": ids}
    if turn.images:
        pictures = [load(file) for file in turn.images.files]
        processed = vision.processor(text=[vision.token * len(pictures)], images=[pictures], return_tensors="pt")
        for name, value in processed.items():
            if name.endswith("token_type_ids"):
                inputs[name] = (ids == IMAGE).long()
            elif name not in ("input_ids", "attention_mask"):
                inputs[name] = value
    on_device = {name: value.to(model.device) for name, value in inputs.items()}
    return model(**on_device, use_cache=False).logits[0, len(turn.prompt_ids) - 1 :].float()


def gradient_of_rows(model, samples, vision):
    """`tiny.padded_gradient`, one row at a time."""
    model.zero_grad()
    tokens = sum(len(sample.turns[0].token_ids) for sample in samples)
    for sample in samples:
        (turn,) = sample.turns
        targets = torch.tensor(turn.token_ids, device=model.device)
        logprobs = row_logits(model, turn, vision).log_softmax(dim=-1).gather(1, targets[:, None])[:, 0]
        weights = (logprobs.detach() - torch.tensor(turn.logprobs, device=model.device)).exp().clamp(max=3)
        (-(weights * sample.advantage * logprobs).sum() / tokens).backward()
    return tiny.flat_gradient(model)


def gradient_of_trees(model, samples, vision, max_tokens=4096, chunking=None):
    """Every forward pass comes before the one backward pass, so a recomputation must find its own trees."""
    model.zero_grad()
    losses = []
    for packed in pack(samples, Sampling(1), 1 / sum(len(one.turns[0].token_ids) for one in samples), max_tokens):
        packed.vision = vision.arguments(packed.images) if packed.images else {}
        packed.chunking = chunking
        microbatch = packed.to(model.device)
        losses.append(PolicyGradient().loss(token_logprobs(model, microbatch), microbatch))
    sum(losses).backward()
    return tiny.flat_gradient(model)


def _token_names(family):
    names = ["boi", "eoi", "image", "video", "gemma_video", "boa", "eoa", "audio"]
    tokens = {f"{name}_token": token for name, token in zip(names, IMAGE_TOKENS, strict=True)}
    if family == "gemma4":
        tokens["video_token"] = tokens.pop("gemma_video_token")
    return {"extra_special_tokens": tokens}


def _qwen_processor(family, tokenizer):
    is_older = family == "qwen2_5_vl"
    sizes = {"patch_size": 14 if is_older else 16, "size": {"shortest_edge": 56 * 56, "longest_edge": 160 * 160}}
    pixels = transformers.Qwen2VLImageProcessor(**deepcopy(sizes))
    if is_older:
        return transformers.Qwen2_5_VLProcessor(pixels, tokenizer, transformers.Qwen2VLVideoProcessor(**sizes))
    return transformers.Qwen3VLProcessor(pixels, tokenizer, transformers.Qwen3VLVideoProcessor(**sizes))
