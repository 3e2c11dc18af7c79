"""A tiny vision-language model, and pictures for it."""

import io
import random

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


def make_processor():
    """One tile for each image, where the model's own settings make 17."""
    return AutoProcessor.from_pretrained(NAME, do_image_splitting=False, size={"longest_edge": 512})


def make_model():
    config = AutoConfig.from_pretrained(NAME)
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config.vision_config.update(small)
    config.text_config.update(small | {"num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.2})
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32)


def picture(colour, size=(40, 30), **options):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def noise(seed, size):
    """Every patch differs, so a token in another's place would show."""
    pixels = random.Random(seed).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def even_tokens(completion_ids, **_):
    return [sum(token % 2 for token in ids) + place / 10 for place, ids in enumerate(completion_ids)]
