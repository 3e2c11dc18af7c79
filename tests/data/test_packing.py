from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.policy.logprobs import padded_inputs
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.rollout.balancing import assign

# So few kinds of token that prefixes, repeats and prompts that continue other prompts are common.
TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6)
PAIRS = st.lists(st.tuples(TOKENS, TOKENS), max_size=12)
quick = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def samples_of(pairs):
    return [
        Sample([Completion(prompt, answer, [-float(place) for place in range(len(answer))], "stop", 0)], float(number))
        for number, (prompt, answer) in enumerate(pairs)
    ]


@quick
@given(PAIRS, st.integers(1, 40), st.booleans())
def test_every_sampled_token_is_predicted_once_from_exactly_its_own_history(pairs, max_tokens, padded):
    found = Counter()
    for batch in pack(samples_of(pairs), Sampling(1), 0.5, max_tokens, padded):
        ids, ends = batch.input_ids.tolist(), batch.subtree_ends.tolist()
        assert len(ids) <= max_tokens or len(batch.sample_index.unique()) == 1
        columns = (batch.source_index, batch.target_ids, batch.sampling_logprobs, batch.advantages)
        for source, *rest in zip(*(column.tolist() for column in columns), strict=True):
            visible = [index for index in range(source + 1) if source < ends[index]]
            assert batch.position_ids[visible].tolist() == list(range(len(visible)))
            found[(tuple(ids[index] for index in visible), *rest)] += 1
    assert found == Counter(
        ((*prompt, *answer[:place]), token, -place, number)
        for number, (prompt, answer) in enumerate(pairs)
        for place, token in enumerate(answer)
    )


@quick
@given(PAIRS)
def test_each_distinct_prefix_stands_once(pairs):
    sequences = [prompt + answer for prompt, answer in pairs]
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence))}
    assert sum(len(batch.input_ids) for batch in pack(samples_of(pairs), Sampling(1), 1.0, 10**6)) == len(prefixes)


@quick
@given(
    st.lists(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=4), max_size=6), st.integers(1, 60), st.booleans()
)
def test_the_calls_of_a_sample_stay_together_and_in_order(episodes, max_tokens, padded):
    samples = [
        Sample([one.turns[0] for one in samples_of(pairs)], 0.0, number=number) for number, pairs in enumerate(episodes)
    ]
    found = {}
    for batch in pack(samples, Sampling(1), 1.0, max_tokens, padded):
        size = padded_inputs(batch).arguments["input_ids"].numel() if padded else len(batch.input_ids)
        assert size <= max_tokens or len(batch.sample_ids) == 1
        ids, ends = batch.input_ids.tolist(), batch.subtree_ends.tolist()
        for source, target, sample in zip(batch.source_index, batch.target_ids, batch.sample_index, strict=True):
            history = [ids[index] for index in range(source + 1) if source < ends[index]]
            found.setdefault(int(batch.sample_ids[sample]), []).append([*history, int(target)])
    assert found == {
        number: [prompt + answer[: place + 1] for prompt, answer in pairs for place in range(len(answer))]
        for number, pairs in enumerate(episodes)
    }


def test_the_budget_of_padded_rows_counts_the_prompt_in_every_row():
    samples = samples_of([([0] * 9, [answer, 0]) for answer in range(6)])
    assert len(pack(samples, Sampling(1), 1.0, 20)) == 1
    assert len(pack(samples, Sampling(1), 1.0, 20, padded=True)) == 3


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=40), st.integers(1, 9))
def test_balanced_ranks_differ_by_no_more_than_the_last_group_given(costs, ranks):
    owners = assign(costs, ranks)
    shares = [[cost for cost, owner in zip(costs, owners, strict=True) if owner == rank] for rank in range(ranks)]
    assert sum(map(len, shares)) == len(costs)
    lightest = min(map(sum, shares))
    assert all(sum(share) - min(filter(None, share), default=0) <= lightest for share in shares)


def test_a_pass_with_enough_tokens_ends_between_prompts_and_never_within_one():
    pairs = [([prompt] * 5, [answer] * 11) for prompt in range(3) for answer in range(4)]
    assert [len(batch.input_ids) for batch in pack(samples_of(pairs), Sampling(1), 1.0, 999, enough=20)] == [45] * 3
