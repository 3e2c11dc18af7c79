"""The README's own example on vLLM, with a tiny model under the name that it loads. As a module, it is a rank's part.

The prompts are those of the file that the variable GSM8K names, or else made up.
"""

import json
import os
import re
import statistics
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from peft import LoraConfig
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast

from lightning_rollout import VLLMEngine, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.engines.weight_sync import WeightSync
from lightning_rollout.patches.bitsandbytes import is_quantised
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import Sampling
from lightning_rollout.weights.export import Export
from tests import tiny
from tests.gpu import ON_THE_STUB, require, run_on_two_ranks
from tests.gpu.engines import WIDER
from tests.runs import Recorder
from tests.support.strategies import GAP

README = Path(__file__).parents[2] / "README.md"
NAME = "Qwen/Qwen2.5-0.5B-Instruct"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 1024
GSM8K = Path(os.environ.get("GSM8K", "no file")).absolute()


def even_tokens(completion_ids, **_):
    """A random model is never `correct`, so that reward alone would leave the weights as they were."""
    return [statistics.mean(token % 2 == 0 for token in ids) for ids in completion_ids]


def gsm8k_lines():
    if GSM8K.is_file():
        return GSM8K.read_text().splitlines()
    return [json.dumps({"question": f"What is {one} times {one + 7}?", "answer": "0"}) for one in range(7473)]


def prepare_folder(kind, **shape):
    lines = gsm8k_lines()
    Path("train.jsonl").write_text("\n".join(lines[2:]))
    Path("test.jsonl").write_text("\n".join(lines[:2]))
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(
        lines[:500], VOCABULARY, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML).save_pretrained(NAME)
    tiny.make_model(kind, vocab_size=VOCABULARY, max_position_embeddings=1024, **WIDER | shape).save_pretrained(NAME)


def run_example(module="", rollout="", trainer="devices=1", **names):
    """The first three are arguments to add, as code. Returns a Recorder, with the example's objects on it."""
    code = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    changes = {
        "learning_rate=1e-6": f"learning_rate=3e-3, {module}",
        "prompts_per_step=64": "prompts_per_step=2",
        "[correct]": "[correct, even_tokens]",
        "num_generations=8": "num_generations=4",
        "max_completion_length=512": f"max_completion_length={4 if ON_THE_STUB else 32}, {rollout}",
        "callbacks=[rollout]": "callbacks=[rollout, run, *watchers]",
        'precision="bf16-mixed"': 'precision="bf16-mixed", enable_progress_bar=False, enable_model_summary=False',
        "max_steps=200": f"max_steps=3, val_check_interval=2, {trainer}",
    }
    for old, new in changes.items():
        require(code.count(old) == 1, f"the README's example no longer has {old}")
        code = code.replace(old, new)
    run = Recorder()
    names = {"run": run, "even_tokens": even_tokens, "watchers": []} | names
    exec(code, names)
    run.module, run.rollout = names["model"], names["rollout"]
    return run


def last_completions(run):
    return [episode.turns[0] for group in run.batches[-1][1].groups for episode in group.episodes]


def follows(run):
    """The engine followed the trainer at every step. The control is the last step's gap to the first weights."""
    gap = max(step[GAP] for step in run.metrics)
    stale = tiny.logprob_gap(AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False), last_completions(run))
    require(isinstance(run.rollout.engine, VLLMEngine) and uses_trees(run.module.model), "not on vLLM and trees")
    require("val/reward" in run.metrics[-1], "it did not validate")
    require(run.module.global_rank or Path("trained/model.safetensors").exists(), "it saved no model")
    prompts = "GSM8K" if GSM8K.is_file() else "made-up prompts"
    return require(gap < 0.1 and stale > 0.25, f"on {prompts}, gap {gap:.3f} (stale weights: {stale:.2f})")


def check_example(device):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare_folder("qwen2")
        return follows(run_example())


def check_adapter(device):
    """With LoRA, whose frozen base each sleep drops."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare_folder("qwen2")
        lora = LoraConfig(r=8, lora_alpha=128, target_modules="all-linear")
        with mock.patch.object(Export, "adapter_weights", autospec=True, side_effect=Export.adapter_weights) as sent:
            finding = follows(run_example("peft_config=lora", lora=lora))
    require(sent.called or device.type == "cpu", "the adapter was merged, and not served")
    return finding


def check_qlora(device):
    """The engine gets the dequantised base, from host memory, and serves the adapter."""

    def noting(sync, model, process):
        places.update(weight.device.type for weight in model.parameters() if not weight.requires_grad)
        send(sync, model, process)

    places = set()
    send = WeightSync.send
    with tempfile.TemporaryDirectory() as folder, chdir(folder), mock.patch.object(WeightSync, "send", noting):
        prepare_folder("qwen2")
        lora = LoraConfig(r=8, lora_alpha=128, target_modules="all-linear")
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
        module = "peft_config=lora, model_init_kwargs={'quantization_config': nf4}"
        run = run_example(module, "offload='all'", lora=lora, nf4=nf4)
        finding = follows(run)
    require(any(map(is_quantised, run.module.parameters())), "the base was not quantised")
    require(places == {"cpu"}, f"the base was on {places} during a sync")
    return finding


class LastWeights(L.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        self.weights = {name: weight.clone() for name, weight in module.model.state_dict().items()}


def check_routing(device):
    """A mixture of experts follows vLLM's routing. In the control it follows another."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare_folder("qwen3_moe", num_experts=8)
        watcher = LastWeights()
        run = run_example(rollout="replay_routing=True", watchers=[watcher])
        finding = follows(run)
    model = run.module.model.to(device)
    model.load_state_dict(watcher.weights)
    (batch,) = pack([Sample([one], 0.0) for one in last_completions(run)], Sampling(1), 1.0, 1 << 20)
    batch, gaps = batch.to(device), []
    for routed in (batch.routed_experts, None, (batch.routed_experts + 1) % 8):
        batch.routed_experts = routed
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            gaps.append((token_logprobs(model, batch) - batch.sampling_logprobs).abs().mean().item())
    replayed, free, wrong = gaps
    finding += f"; {replayed:.3f} with replay, {free:.3f} without (other experts: {wrong:.2f})"
    return require(replayed < min(0.05, free + 0.005) and wrong > 0.1, finding)


def check_tensor_parallel(device):
    """One engine on two GPUs follows a trainer under FSDP2."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare_folder("qwen2", num_key_value_heads=2)
        with mock.patch.dict(os.environ, GSM8K=str(GSM8K)):  # the ranks start in another folder
            run_on_two_ranks(__name__)
        return "; ".join(Path(f"rank-{rank}").read_text() for rank in range(2))


def run_tensor_parallel():
    engine = VLLMEngine(tensor_parallel_size=2)
    strategy = L.pytorch.strategies.ModelParallelStrategy()
    run = run_example("", "engine=engine", "devices=2, strategy=strategy", engine=engine, strategy=strategy)
    rank = run.module.global_rank
    require(engine.bytes_to_wake > 0, f"rank {rank} does not know what the engine needs to wake")
    Path(f"rank-{rank}").write_text(f"rank {rank} {follows(run)}")


if __name__ == "__main__":
    run_tensor_parallel()
