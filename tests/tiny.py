"""Tiny random models, a tokenizer and a plain padded GRPO. The GPU checks share them, so they need no pytest."""

import asyncio
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from lightning_rollout import PolicyGradient, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.records import Completion, Request, Sampling

CPU = torch.device("cpu")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # for engines: vLLM is built for one or the other
BOS, EOS = 0, 1
SPECIAL = ["<s>", "</s>", "<unk>", "<user>", "<assistant>", "<system>"]
WORDS = [f"w{number}" for number in range(58)]
VOCABULARY = len(SPECIAL) + len(WORDS)
TEMPLATE = (
    "<s> {% for message in messages %}<{{ message.role }}> {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "mistral": {"sliding_window": 8},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16},
    "gemma3_text": WINDOWED,
    "gpt2": {},
    "granite": {"logits_scaling": 2.0},
    "phi": {},
}
WITH_SINKS = {
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite_swa": WINDOWED,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": _EXPERTS | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "olmo_hybrid": _DELTA_NET,
    "nemotron_h": {
        "num_hidden_layers": ...,
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128},
}


def make_tokenizer(words=WORDS, template=TEMPLATE, **options):
    """Its padding token is its EOS, and it adds a BOS to plain text."""
    vocabulary = {token: number for number, token in enumerate(SPECIAL + words)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template, **options
    )


def make_model(kind="llama", seed=0, **changes):
    return initialise(AutoModelForCausalLM, make_config(kind, **changes), seed)


def make_config(kind, **changes):
    """The weights are large enough that a wrong mask or a stale weight moves the logprobs."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    settings |= (ARCHITECTURES | WITH_SINKS | HYBRIDS).get(kind, {}) | changes
    return AutoConfig.for_model(kind, **{name: value for name, value in settings.items() if value is not ...})


def initialise(loader, config, seed):
    torch.manual_seed(seed)
    model = loader.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # slow decays, so that a wrong state is not forgotten within a few tokens
            torch.nn.init.uniform_(parameter, -5, -2)
    return model


def save_classifier(folder, **changes):
    config = make_model(seed=5, num_labels=1, pad_token_id=EOS).config
    config.update(changes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_rows(count):
    generator = random.Random(0)
    return [
        {"prompt": " ".join(generator.choices(WORDS, k=generator.randint(2, 9))), "answer": "w1", "number": number}
        for number in range(count)
    ]


def low_tokens(completion_ids, **_):
    """A reward that a random model learns within a few steps."""
    return [sum(len(SPECIAL) <= token < VOCABULARY // 3 for token in ids) / len(ids) for ids in completion_ids]


@torch.no_grad()
def perturb(model, scale=0.1):
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.add_(torch.randn_like(parameter), alpha=scale)


def make_samples(seed=0, prompts=3, longest=100):
    """Groups with a header in common, an EOS inside each prompt, a repeated answer and a one-token answer."""
    generator = random.Random(seed)

    def tokens(most):
        return generator.choices(range(VOCABULARY), k=generator.randint(1, most))

    header, samples = [BOS, *tokens(10), EOS], []
    for _ in range(prompts):
        prompt, repeated = header + tokens(longest), tokens(longest)
        for answer in (repeated, repeated, [EOS], [*tokens(longest), EOS], repeated[:3] + tokens(longest)):
            logprobs = [generator.uniform(-6, -3) for _ in answer]
            samples.append(Sample([Completion(prompt, answer, logprobs, "stop", 0)], generator.gauss(0, 1)))
    return samples


def padded_logprobs(model, completions, temperature=1.0):
    """One tensor for each completion, from the model's own forward pass and its full logits."""
    rows = [torch.tensor([*one.prompt_ids, *one.token_ids], device=model.device) for one in completions]
    ids = pad_sequence(rows, batch_first=True, padding_value=EOS)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    logprobs = (model(input_ids=ids, attention_mask=mask).logits.float() / temperature).log_softmax(dim=-1)
    chosen = logprobs[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
    return [row[len(one.prompt_ids) - 1 :][: len(one.token_ids)] for row, one in zip(chosen, completions, strict=True)]


def padded_gradient(model, samples, temperature=1.0):
    """Token-mean GRPO with truncated importance weights, written as plainly as it can be."""
    model.zero_grad()
    pairs = [(turn, sample.advantage) for sample in samples for turn in sample.turns]
    loss, completions = 0, [turn for turn, _ in pairs]
    for logprobs, (turn, advantage) in zip(padded_logprobs(model, completions, temperature), pairs, strict=True):
        weights = (logprobs.detach() - torch.tensor(turn.logprobs, device=model.device)).exp().clamp(max=3)
        loss -= (weights * advantage * logprobs).sum()
    (loss / sum(len(one.token_ids) for one in completions)).backward()
    return flat_gradient(model)


def packed_gradient(model, samples, max_tokens=4096, temperature=1.0):
    model.zero_grad()
    weight = 1 / sum(len(sample.turns[0].token_ids) for sample in samples)
    for microbatch in pack(samples, Sampling(1, temperature), weight, max_tokens):
        microbatch = microbatch.to(model.device)
        PolicyGradient().loss(token_logprobs(model, microbatch), microbatch).backward()
    return flat_gradient(model)


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@torch.no_grad()
def logprob_gap(model, completions, temperature=1.0):
    ours = torch.cat(padded_logprobs(model, completions, temperature)).cpu()
    return (ours - torch.tensor([value for one in completions for value in one.logprobs])).abs().mean().item()


def wake(engine, model, version=0):
    engine.wake_weights()
    engine.load_weights(model, version)
    engine.wake_kv_cache()


def generate(engine, prompts, sampling, first_seed=0):
    async def all_at_once():
        seeded = enumerate(prompts, first_seed)
        return await asyncio.gather(*(engine.generate(Request(prompt, sampling, seed)) for seed, prompt in seeded))

    return asyncio.run(all_at_once())
