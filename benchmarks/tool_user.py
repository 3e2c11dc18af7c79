"""Teaches a small model to call a tool in every turn, so that both sides have multi-turn episodes to train on."""

import json
import random
from importlib.resources import files
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workload import TOOL_TURNS, look_up


def save_tool_user(name: str, questions: list[str], folder: Path, steps: int = 24) -> str:
    """It gets Qwen2.5's chat template, whose tool calls TRL can read."""
    tokenizer, generator = AutoTokenizer.from_pretrained(name), random.Random(0)
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for question in generator.sample(questions, steps):
        opening = [{"role": "user", "content": question}]
        pieces = [tokenizer.apply_chat_template(opening, tools=[look_up], add_generation_prompt=True, tokenize=False)]
        for word in generator.choices([word for word in question.split() if word.isalpha()], k=TOOL_TURNS):
            call = json.dumps({"name": "look_up", "arguments": {"word": word}})
            result = f"<tool_response>\n{look_up(word)}\n</tool_response>"
            pieces.append(f"<tool_call>\n{call}\n</tool_call><|im_end|>")
            pieces.append(f"\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n")
        encoded = tokenizer(pieces[:-1], add_special_tokens=False)["input_ids"]
        pairs = [(token, token if place % 2 else -100) for place, ids in enumerate(encoded) for token in ids]
        inputs, labels = torch.tensor(pairs, device=model.device).T[:, None]
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for stepper in (optimizer, schedule):
            stepper.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
