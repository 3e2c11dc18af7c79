"""vLLM follows the trainer, for each family of models. tests/family_sweep.py runs these."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from lightning_rollout import VLLMEngine
from lightning_rollout.records import Sampling
from tests import families, tiny
from tests.gpu import require

PROMPTS = [[tiny.BOS, *range(2, length)] for length in (4, 20, 60, 60)]


def processor_of(family):
    return families.make_tokenizer(family) if family in families.VISION else None


def perturb(model):
    """Also the buffers that a checkpoint holds, such as a router's bias."""
    tiny.perturb(model, 0.05)
    for name, buffer in model.named_buffers():
        if name in model.state_dict():
            buffer.add_(torch.randn_like(buffer), alpha=0.05)


def check_logprobs(device, family):
    """After each sync the engine's logprobs are the trainer's, and not those of the weights before."""
    model = families.make_model(family).to(device).eval()
    model.set_attn_implementation("eager")
    gaps = []
    stale = []
    with closing(VLLMEngine(dtype="bfloat16", buffer_bytes=20_000, kv_cache_memory_bytes=1 << 27)) as engine:
        engine.start(model, 128, processor=processor_of(family), max_sequences=len(PROMPTS))
        for version in range(3):
            tiny.wake(engine, model, version)
            completions = tiny.generate(engine, PROMPTS, Sampling(16))
            gaps.append(tiny.logprob_gap(model, completions))
            perturb(model)
            stale.append(tiny.logprob_gap(model, completions))
    return require(max(gaps) < 0.1 and min(stale) > 0.25, f"gap {max(gaps):.3f} (stale weights: {min(stale):.2f})")


def check_bits(device, family):
    """After a sync, vLLM's worker holds the bits that it reads itself from Transformers' own `save_pretrained`.

    The first sync goes through the loader, and the later ones through the load plan where there is one.
    """
    from lightning_rollout.engines.spec import ModelSpec
    from lightning_rollout.engines.vllm.backend import engine_arguments

    model = families.make_model(family)
    perturb(model)
    other = families.make_model(family, seed=1)
    perturb(other)
    spec = ModelSpec.of(model.bfloat16(), device, torch.bfloat16, 128, False, processor_of(family))
    options = VLLMEngine().backend_options(device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        with _worker(engine_arguments(spec, options, folder)) as worker, _syncing(worker, spec) as sync:
            first, stale, last = [sync(one.to(device)) for one in (model, other, model)]
            is_planned = worker._rollout_plan is not None
        arguments = engine_arguments(spec, options | {"load_format": "safetensors"}, folder)
        model.cpu().save_pretrained(folder)
        with _worker(arguments) as worker:
            expected = _weights(worker)
    wrong = [name for name in expected for synced in (first, last) if not torch.equal(synced[name], expected[name])]
    require(not wrong, f"other bits in {sorted(set(wrong))}")
    same = [name for name in expected if torch.equal(stale[name], expected[name]) and not name.endswith("_scale")]
    require(not same, f"another model's weights left {same} as they were")
    return f"{len(expected)} tensors, through the {'load plan' if is_planned else 'loader'}"


@contextmanager
def _worker(arguments):
    """In this process, with its model built and never run: most of these models' kernels have no stand-in."""
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    executor = UniProcExecutor(arguments.create_engine_config())
    try:
        yield executor.driver_worker.worker
    finally:
        executor.shutdown()
        cleanup_dist_env_and_memory()


@contextmanager
def _syncing(worker, spec):
    """Yields a function that sends a model, and returns what the worker then holds."""
    import pickle

    from lightning_rollout.engines.vllm.names import VLLMNames
    from lightning_rollout.weights.export import Export
    from lightning_rollout.weights.staging import WeightSender

    address = worker.rollout_listen(pickle.dumps(VLLMNames(spec.model_class, spec.config)))
    with closing(WeightSender(address, spec.device, 1 << 20)) as sender, ThreadPoolExecutor(1) as trainer:
        worker.rollout_accept()

        def sync(model):
            sending = trainer.submit(sender.send, Export(model, spec.device).weights(spec.dtype))
            worker.rollout_load_weights()
            sending.result()
            return _weights(worker)

        yield sync


def _weights(worker):
    return {name: tensor.to("cpu", copy=True) for name, tensor in worker.get_model().state_dict().items()}
