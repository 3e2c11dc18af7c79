"""What is measured alike on both sides of the step benchmark."""

import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import torch

from lightning_rollout.rewards.builtin import similarity

TARGET_REWARD = 0.8


class StepMeter:
    """Counts the tokens that enter the trainer's model, padding included, and times named phases."""

    def __init__(self, model: Any, tokenizer: Any, held_out: list[dict[str, Any]] | None) -> None:
        self._model, self._tokenizer, self._held_out, self._paused = model, tokenizer, held_out, 0.0
        self.steps: list[dict[str, float]] = []
        self._current: Counter[str] = Counter()
        self._weights = _weights_for_a_token(model)
        self._passes = (
            3 if all(one.requires_grad for one in model.parameters()) else 2
        )  # frozen weights get no gradient
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def timing(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = function(*args, **kwargs)
            self._current[phase] += time.perf_counter() - began
            return result

        return timed

    def end_step(self, **more: float) -> bool:
        """Returns whether the held-out reward has reached the target. The clock stops while that is measured."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        operations = 2 * self._passes * self._weights * self._current["backward"]
        zeros = dict.fromkeys(("forward", "backward", "sync", "generate"), 0.0)
        self.steps.append(
            zeros
            | self._current
            | more
            | {"ended": (now := time.perf_counter()) - self._paused, "operations": operations}
            | {"cpu_so_far": time.process_time(), "engine_cpu_so_far": _cpu_of_descendants()}
        )
        reward = self.steps[-1]["reward"] = self._score() if self._held_out and len(self.steps) % 2 == 0 else 0.0
        self._current, self._paused = Counter(), self._paused + time.perf_counter() - now
        return reward >= TARGET_REWARD

    @torch.no_grad()
    def _score(self) -> float:
        prompts, answers = zip(*((row["prompt"], row["answer"]) for row in self._held_out or ()), strict=True)
        texts = self._tokenizer.apply_chat_template(list(prompts), add_generation_prompt=True, tokenize=False)
        inputs = self._tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(self._model.device)
        with torch.autocast(self._model.device.type, torch.bfloat16):
            ids = self._model.generate(**inputs, max_new_tokens=10, do_sample=False, use_cache=True)
        replies = self._tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return statistics.mean(score or 0.0 for score in similarity(replies, answers))

    def _count(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self._current["forward"] += inputs[0].numel()
        self._current["backward"] += inputs[0].numel() * torch.is_grad_enabled()


def _cpu_of_descendants() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def _weights_for_a_token(model: Any) -> float:
    """Of a mixture's experts, those that it is routed to."""
    total = 0.0
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            share = model.config.num_experts_per_tok / len(weight) if ".experts." in name else 1
            total += share * weight.numel()
    return total


def peak_memory(process: subprocess.Popen[Any]) -> int:
    """Waits for it. Returns the most resident bytes that it and its descendants had together."""
    root, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in (root, *root.children(recursive=True))))
        time.sleep(0.25)
    return peak


def matrix_rate() -> float:
    """Operations a second in bf16."""
    on_gpu = torch.cuda.is_available()
    size, seconds = 8192 if on_gpu else 2048, []
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu")
    for _ in range(15):
        began = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / statistics.median(seconds)
