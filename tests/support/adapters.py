"""The kinds of adapter, and folders that hold one."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import tiny

NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


def all_linear(**options):
    return LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=12, target_modules="all-linear", **options)


def dora_with_copies():
    """The copies of the embedding and the head are tied, as the tiny model's own are."""
    copies = ["embed_tokens", "lm_head", "input_layernorm"]
    return all_linear(use_dora=True, modules_to_save=copies, ensure_weight_tying=True)


def save_adapter(base, folder, config=None):
    """One that has been trained, without a tokenizer. Returns the model that it was part of."""
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config or all_linear())
    tiny.perturb(model, 0.03)
    model.save_pretrained(folder)
    return model
