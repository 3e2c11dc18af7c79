"""vLLM follows the trainer, for each family of models. tests/family_sweep.py runs these.

To spare each family the start of two processes, vLLM runs in this one, with our arguments and our worker extension.
"""

import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from vllm import LLMEngine, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from lightning_rollout import VLLMEngine
from lightning_rollout.engines.spec import ModelSpec, sampling_arguments
from lightning_rollout.engines.vllm.backend import engine_arguments
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.records import Completion, Request, Sampling
from lightning_rollout.weights.export import Export
from lightning_rollout.weights.files import write_weights
from tests import families, tiny
from tests.gpu import require, sending

PROMPTS = [[tiny.BOS, *range(2, length)] for length in (4, 20, 60, 60)]
SMALL = {"kv_cache_memory_bytes": 1 << 27, "max_num_seqs": 4, "max_num_batched_tokens": 512, "skip_mm_profiling": True}
_FOR_LOGPROBS = {
    # With larger embeddings Gemma repeats its last token, whatever its other weights are.
    "gemma3": {"initializer_range": 0.03},
    "gemma4": {"initializer_range": 0.03},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp", "full_attention"]},  # no CPU kernel for its experts
}
# CUDA IPC needs a second process, which starts when it is first used.
_TRAINER = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def check_logprobs(device, family):
    """After each sync the engine's logprobs are the trainer's, and not those of other weights."""
    model = _make_model(family, **_FOR_LOGPROBS.get(family, {})).eval()
    model.set_attn_implementation("eager")
    spec = _spec(family, model, device)
    gaps = []
    stale = []
    with _folder() as folder, ExitStack() as ending:
        ending.callback(cleanup_dist_env_and_memory)
        engine = LLMEngine.from_engine_args(_arguments(spec, folder))
        ending.callback(engine.engine_core.shutdown)
        (worker,) = engine.collective_rpc(lambda wrapper: wrapper)
        sync = _connect(worker, spec)
        for _ in range(3):
            sync(model)
            engine.reset_prefix_cache()
            completions = _generate(engine)
            gaps.append(tiny.logprob_gap(model, completions))
            _perturb(model)
            stale.append(tiny.logprob_gap(model, completions))
    return require(max(gaps) < 0.1 and min(stale) > 0.25, f"gap {max(gaps):.3f} (stale weights: {min(stale):.2f})")


def check_bits(device, family):
    """After a sync, vLLM's worker holds the bits that it reads itself from Transformers' own `save_pretrained`.

    The first sync goes through the loader, and the later ones through the load plan where there is one. A stock
    server's way, from a folder, gives the same.
    """
    model, other = [_perturb(_make_model(family, seed=seed).bfloat16()) for seed in (0, 1)]
    spec = _spec(family, model, device)
    synced = []
    with _folder() as folder:
        with _worker(_arguments(spec, folder)) as worker:
            sync = _connect(worker, spec)
            for one in (model, other, model):
                sync(one)
                synced.append(_weights(worker))
            is_planned = worker._rollout_plan is not None
        arguments = _arguments(spec, folder, load_format="safetensors")
        model.save_pretrained(folder, state_dict=_as_published(model))
        with _worker(arguments) as worker:
            expected = _weights(worker)
            shared = folder.with_name("shared")
            shared.mkdir()
            weights = ((one.name, one.values.view(one.shape)) for one in Export(other, tiny.CPU).weights(spec.dtype))
            write_weights(VLLMNames(spec.model_class, spec.config).convert(weights), shared)
            worker.reload_weights(weights_path=str(shared))
            torch.testing.assert_close(_weights(worker), synced[1], atol=0, rtol=0)
    first, stale, last = [{name for name in expected if torch.equal(one[name], expected[name])} for one in synced]
    require(first == last == expected.keys(), f"other bits in {sorted(expected.keys() - (first & last))}")
    # Attention's scales are vLLM's own.
    require(all(name.endswith("_scale") for name in stale), f"another model's weights left {sorted(stale)} alone")
    return f"{len(expected)} tensors, through the {'load plan' if is_planned else 'loader'}"


def _make_model(family, **changes):
    """With every expert chosen, since bf16's rounding flips the choices of so small a router."""
    if getattr(families.make_model(family).config, "num_experts_per_tok", None):
        changes["num_experts_per_tok"] = 4
    return families.make_model(family, **changes)


def _perturb(model):
    """Also the buffers that a checkpoint holds, such as a router's bias."""
    for weight in model.state_dict().values():
        weight.add_(torch.randn_like(weight), alpha=0.05)
    return model


def _spec(family, model, device):
    processor = families.make_tokenizer(family) if family in families.VISION else None
    if family == "gemma3":  # vLLM looks them up
        processor.tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    return ModelSpec.of(model, device, torch.bfloat16, 128, False, processor)


def _arguments(spec, folder, **changes):
    return engine_arguments(spec, VLLMEngine(**SMALL | changes).backend_options(spec.device), folder)


def _as_published(model):
    """Transformers saves a new Gemma 3 without a prefix that the published ones have, and vLLM needs."""
    prefix = "vision_tower.vision_model." if model.config.model_type == "gemma3" else "vision_tower."
    return {name.replace("vision_tower.", prefix): tensor for name, tensor in model.state_dict().items()}


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch, "model")


@contextmanager
def _worker(arguments):
    """With its model built and never run: most of these models' kernels have no stand-in on the stub."""
    arguments.attention_backend = None  # the stub's choice has no latent attention
    with ExitStack() as ending:
        ending.callback(cleanup_dist_env_and_memory)
        executor = UniProcExecutor(arguments.create_engine_config())
        ending.callback(executor.shutdown)
        yield executor.driver_worker.worker


def _connect(worker, spec):
    """Returns a function that sends it a model's weights."""
    address = worker.rollout_listen(pickle.dumps(VLLMNames(spec.model_class, spec.config)))
    _TRAINER.submit(sending.connect, address, spec.device).result()
    worker.rollout_accept()

    def sync(model):
        shards = pickle.dumps(list(Export(model, tiny.CPU).weights(spec.dtype)))
        sent = _TRAINER.submit(sending.send, address, shards, spec.device)
        worker.rollout_load_weights()
        sent.result()

    return sync


def _generate(engine):
    for seed, prompt in enumerate(PROMPTS):
        sampling = SamplingParams(**sampling_arguments(Request(prompt, Sampling(16), seed)), logprobs=0)
        engine.add_request(str(seed), {"prompt_token_ids": prompt}, sampling)
    completions = []
    while engine.has_unfinished_requests():
        for result in filter(lambda result: result.finished, engine.step()):
            (output,) = result.outputs
            logprobs = [place[token].logprob for token, place in zip(output.token_ids, output.logprobs, strict=True)]
            completions.append(Completion(result.prompt_token_ids, list(output.token_ids), logprobs, "length", 0))
    return completions


def _weights(worker):
    return {name: tensor.to("cpu", copy=True) for name, tensor in worker.get_model().state_dict().items()}
