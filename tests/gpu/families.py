"""vLLM follows the trainer, for each family of models. tests/family_sweep.py runs these."""

import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from lightning_rollout import RemoteEngine, VLLMEngine
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.records import Sampling
from lightning_rollout.weights.export import Export
from tests import families, tiny
from tests.gpu import require, sending
from tests.support import quick_vllm

PROMPTS = [[tiny.BOS, *range(2, length)] for length in (4, 20, 60, 60)]
# CUDA IPC needs a second process, which starts when it is first used.
_TRAINER = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def processor_of(family):
    if family not in families.VISION:
        return None
    processor = families.make_tokenizer(family)
    if family == "gemma3":  # vLLM looks them up
        processor.tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    return processor


def with_every_expert(family, **changes):
    """bf16's rounding flips the choices of so small a router."""
    if getattr(families.make_model(family).config, "num_experts_per_tok", None):
        changes["num_experts_per_tok"] = 4
    return families.make_model(family, **changes)


def perturb(model):
    """Also the buffers that a checkpoint holds, such as a router's bias."""
    tiny.perturb(model, 0.05)
    for name, buffer in model.named_buffers():
        if name in model.state_dict():
            buffer.add_(torch.randn_like(buffer), alpha=0.05)


def check_logprobs(device, family):
    """After each sync the engine's logprobs are the trainer's, and not those of the weights before."""
    model = with_every_expert(family).to(device).eval()
    model.set_attn_implementation("eager")
    gaps = []
    stale = []
    with closing(VLLMEngine(dtype="bfloat16", buffer_bytes=20_000, kv_cache_memory_bytes=1 << 27)) as engine:
        engine.backend = quick_vllm.make_backend
        engine.start(model, 128, processor=processor_of(family), max_sequences=len(PROMPTS))
        for version in range(3):
            tiny.wake(engine, model, version)
            completions = tiny.generate(engine, PROMPTS, Sampling(16))
            gaps.append(tiny.logprob_gap(model, completions))
            perturb(model)
            stale.append(tiny.logprob_gap(model, completions))
    return require(max(gaps) < 0.1 and min(stale) > 0.25, f"gap {max(gaps):.3f} (stale weights: {min(stale):.2f})")


def check_server(device, family):
    """A stock `vllm serve` starts from another model's weights, and takes the trainer's through a folder."""
    from tests.runs import fit, make_module
    from tests.support.servers import vllm_serve

    untied = {"tie_word_embeddings": False}  # the CPU build does not reload a tied head
    arguments = ["--logprobs-mode=processed_logprobs", "--dtype=bfloat16"]
    with tempfile.TemporaryDirectory() as scratch:
        served = Path(scratch, "served")
        with_every_expert(family, seed=1, **untied).save_pretrained(served)
        families.make_tokenizer(family).save_pretrained(served)
        with vllm_serve(served, *arguments, VLLM_SERVER_DEV_MODE="1") as url:
            module = make_module(with_every_expert(family, **untied), learning_rate=0.02)
            run = fit(RemoteEngine(url, f"{scratch}/shared"), module, max_steps=3, accelerator=device.type)
    gap = max(metrics["sampling/sampling_logp_difference/mean"] for metrics in run.metrics)
    stale = tiny.logprob_gap(with_every_expert(family, **untied), [one.turns[0] for one in run.episodes[-16:]])
    return require(gap < 0.1 and stale > 0.25, f"gap {gap:.3f} (stale weights: {stale:.2f})")


def check_bits(device, family):
    """After a sync, vLLM's worker holds the bits that it reads itself from Transformers' own `save_pretrained`.

    The first sync goes through the loader, and the later ones through the load plan where there is one.
    """
    from lightning_rollout.engines.vllm.backend import engine_arguments

    quick_vllm.inspect_models_here()
    model = families.make_model(family).bfloat16()
    perturb(model)
    other = families.make_model(family, seed=1).bfloat16()
    perturb(other)
    spec = ModelSpec.of(model, device, torch.bfloat16, 128, False, processor_of(family))
    options = VLLMEngine().backend_options(device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        with _worker(engine_arguments(spec, options, folder)) as worker:
            sync = _connect(worker, spec)
            first, stale, last = [sync(one) for one in (model, other, model)]
            is_planned = worker._rollout_plan is not None
        arguments = engine_arguments(spec, options | {"load_format": "safetensors"}, folder)
        model.save_pretrained(folder, state_dict=_as_published(model))
        with _worker(arguments) as worker:
            expected = _weights(worker)
    wrong = [name for name in expected for synced in (first, last) if not torch.equal(synced[name], expected[name])]
    require(not wrong, f"other bits in {sorted(set(wrong))}")
    same = [name for name in expected if torch.equal(stale[name], expected[name]) and not name.endswith("_scale")]
    require(not same, f"another model's weights left {same} as they were")
    return f"{len(expected)} tensors, through the {'load plan' if is_planned else 'loader'}"


def _as_published(model):
    """Transformers saves a new Gemma 3 without a prefix that the published ones have, and vLLM needs."""
    prefix = "vision_tower.vision_model." if model.config.model_type == "gemma3" else "vision_tower."
    return {name.replace("vision_tower.", prefix): tensor for name, tensor in model.state_dict().items()}


@contextmanager
def _worker(arguments):
    """In this process, with its model built and never run: most of these models' kernels have no stand-in."""
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    arguments.attention_backend = None  # the stub's choice has no latent attention
    executor = UniProcExecutor(arguments.create_engine_config())
    try:
        yield executor.driver_worker.worker
    finally:
        executor.shutdown()
        cleanup_dist_env_and_memory()


def _connect(worker, spec):
    """Returns a function that sends a model, and returns what the worker then holds."""
    address = worker.rollout_listen(pickle.dumps(VLLMNames(spec.model_class, spec.config)))
    _TRAINER.submit(sending.connect, address, spec.device).result()
    worker.rollout_accept()

    def sync(model):
        shards = pickle.dumps(list(Export(model, tiny.CPU).weights(spec.dtype)))
        sent = _TRAINER.submit(sending.send, address, shards, spec.device)
        worker.rollout_load_weights()
        sent.result()
        return _weights(worker)

    return sync


def _weights(worker):
    return {name: tensor.to("cpu", copy=True) for name, tensor in worker.get_model().state_dict().items()}
