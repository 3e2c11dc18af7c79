"""What both real engines promise."""

import math

import pytest
import torch

from lightning_rollout import TransformersEngine, VLLMEngine, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import EngineError
from lightning_rollout.records import Sampling
from tests import tiny

# Longer than a block of vLLM's prefix cache, and of different lengths.
PROMPTS = [[tiny.BOS, *range(2, length)] for length in (4, 20, 60, 60)]
GREEDY, SAMPLED = Sampling(12, temperature=0), Sampling(12)


def test_logprobs_follow_the_trainer_past_a_cached_prefix(engine):
    model = tiny.make_model()
    for version in range(3):
        tiny.wake(engine, model, version)  # no sleep between, which would empty the cache by itself
        completions = tiny.generate(engine, PROMPTS, SAMPLED)
        assert tiny.logprob_gap(model, completions) < 1e-3
        assert {completion.version for completion in completions} == {version}
        tiny.perturb(model)
        assert tiny.logprob_gap(model, completions) > 0.25


@pytest.mark.parametrize("level", [1, 2])
def test_greedy_output_is_the_same_over_three_cycles(engine, level):
    model, outputs = tiny.make_model(), []
    engine.sleep_level = level
    for _ in range(3):
        tiny.wake(engine, model)
        outputs.append([completion.token_ids for completion in tiny.generate(engine, PROMPTS, GREEDY)])
        engine.sleep()
    expected = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    assert outputs[0][0] == expected[0, len(PROMPTS[0]) :].tolist()
    assert outputs[0] == outputs[1] == outputs[2]


def test_level_1_keeps_the_weights(engine):
    model = tiny.make_model(seed=5)
    tiny.wake(engine, model)
    engine.sleep_level = 1
    engine.sleep()
    engine.wake_weights()
    engine.wake_kv_cache()
    assert tiny.logprob_gap(model, tiny.generate(engine, PROMPTS, SAMPLED)) < 1e-3


def test_nothing_generates_while_asleep_half_awake_or_without_weights(engine):
    model = tiny.make_model()
    engine.sleep()
    with pytest.raises(EngineError, match="while asleep"):
        tiny.generate(engine, PROMPTS, GREEDY)
    with pytest.raises(EngineError, match="wake_weights"):
        engine.load_weights(model, 0)
    engine.wake_weights()
    engine.wake_weights()
    engine.load_weights(model, 0)
    with pytest.raises(EngineError, match="kv_cache"):
        tiny.generate(engine, PROMPTS, GREEDY)
    engine.sleep()
    engine.wake_weights()
    engine.wake_kv_cache()
    engine.wake_kv_cache()
    with pytest.raises(EngineError, match="no weights"):
        tiny.generate(engine, PROMPTS, GREEDY)
    engine.load_weights(model, 0)
    assert tiny.logprob_gap(model, tiny.generate(engine, PROMPTS, SAMPLED)) < 1e-3


def test_the_stop_token_is_kept_and_the_finish_reason_is_the_engines(engine):
    tiny.wake(engine, tiny.make_model())
    (free,) = tiny.generate(engine, PROMPTS[:1], SAMPLED)
    assert (len(free.token_ids), len(free.logprobs), free.finish_reason) == (12, 12, "length")
    stop = free.token_ids[3]
    length = free.token_ids.index(stop) + 1
    for limit in (12, length):  # a stop token in the last place is still a stop
        (stopped,) = tiny.generate(engine, PROMPTS[:1], Sampling(limit, stop_ids=(stop,)))
        assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:length], "stop")


def test_a_seed_decides_the_sample_whatever_else_is_in_the_batch(engine):
    tiny.wake(engine, tiny.make_model())
    together = [completion.token_ids for completion in tiny.generate(engine, PROMPTS, SAMPLED)]
    assert tiny.generate(engine, PROMPTS[3:], SAMPLED, first_seed=3)[0].token_ids == together[3]
    assert together[2] != together[3]


@pytest.mark.parametrize("sampling", [Sampling(8, 0.6), Sampling(8, top_p=0.7), Sampling(8, 1.4, top_p=0.9, top_k=6)])
def test_with_equal_weights_every_importance_ratio_is_1(engine, sampling):
    model = tiny.make_model()
    tiny.wake(engine, model)
    samples = [Sample([completion], 0.0) for completion in tiny.generate(engine, PROMPTS * 4, sampling)]
    (microbatch,) = pack(samples, sampling, 1.0, 4096)
    torch.testing.assert_close(token_logprobs(model, microbatch), microbatch.sampling_logprobs, atol=1e-3, rtol=0)


def test_tokens_are_drawn_with_the_probability_that_is_reported(engine):
    tiny.wake(engine, tiny.make_model())
    draws = tiny.generate(engine, PROMPTS[:1] * 600, Sampling(1, 0.8, top_k=4))
    reported = {draw.token_ids[0]: math.exp(draw.logprobs[0]) for draw in draws}
    assert sum(reported.values()) == pytest.approx(1, abs=1e-3)
    for token, probability in reported.items():
        assert sum(draw.token_ids == [token] for draw in draws) / 600 == pytest.approx(probability, abs=0.07)


def test_more_prompt_tokens_than_one_prefill_takes(engine):
    model = tiny.make_model()
    tiny.wake(engine, model)
    prompts = torch.randint(tiny.VOCABULARY, (300, 239)).tolist()
    assert tiny.logprob_gap(model, tiny.generate(engine, prompts, Sampling(2))) < 1e-3


def test_a_request_that_does_not_fit_is_refused(engine):
    tiny.wake(engine, tiny.make_model())
    with pytest.raises(EngineError, match="holds 256"):
        tiny.generate(engine, [[2] * 250], SAMPLED)


@pytest.mark.parametrize(
    ("engine_class", "kind", "tied"),
    [
        (TransformersEngine, "gemma2", False),
        (TransformersEngine, "gpt2", True),
        (VLLMEngine, "qwen2", False),
        (VLLMEngine, "qwen3", True),
        (VLLMEngine, "qwen3_moe", False),
        (VLLMEngine, "gemma3_text", True),
    ],
)
def test_other_models_in_bf16_and_then_a_model_that_does_not_match(engine_class, kind, tied):
    model = tiny.make_model(kind, tie_word_embeddings=tied, vocab_size=100).to(tiny.DEVICE)  # vLLM pads this vocabulary
    options = {"kv_cache_memory_bytes": 1 << 26} if engine_class is VLLMEngine else {"max_batch_tokens": 100}
    engine = engine_class(dtype="bfloat16", buffer_bytes=3000, **options)
    engine.start(model, max_model_len=128)
    try:
        for version in range(2):
            tiny.perturb(model)
            tiny.wake(engine, model, version)
            model.eval().set_attn_implementation("eager")
            assert tiny.logprob_gap(model, tiny.generate(engine, PROMPTS, SAMPLED)) < 0.1
        if tied:
            model.surplus = torch.nn.Linear(40, 40)
        else:
            del model.model.norm
        with pytest.raises(EngineError, match="surplus" if tied else "model.norm.weight"):
            engine.load_weights(model, 2)
        with pytest.raises(EngineError, match="closed"):
            tiny.generate(engine, PROMPTS, SAMPLED)
    finally:
        engine.close()
