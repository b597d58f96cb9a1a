import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastbin.data import Split
from fastbin.data.order import SequentialOrder, ShuffledOrder
from fastbin.data.sources.base import ArrayImages
from fastbin.errors import FastbinError

CLASS_SIZES = st.lists(st.integers(2, 40), min_size=1, max_size=6)


def split_with(sizes):
    labels = np.random.default_rng(0).permutation(np.arange(len(sizes)).repeat(sizes))
    return Split.of(ArrayImages("set", np.zeros((len(labels), 1, 1), np.uint8)), labels)


@given(CLASS_SIZES, st.integers(1, 300))
def test_a_limit_is_as_even_as_the_classes_allow(sizes, count):
    whole = split_with(sizes)
    part = whole.limit(count)
    taken = part.labels.bincount(minlength=len(sizes)).numpy()
    assert len(set(part.rows)) == min(count, sum(sizes))
    assert ((taken >= taken.max() - 1) | (taken == sizes)).all()
    assert part.labels.tolist() == whole.labels[part.rows].tolist()


@given(CLASS_SIZES, st.floats(0.01, 0.99))
def test_fractions_and_held_out_parts_take_from_every_class(sizes, share):
    whole = split_with(sizes)
    rest, held = whole.hold_out(share)
    assert sorted([*rest.rows, *held.rows]) == list(range(len(whole)))
    assert len(rest.labels.unique()) == len(held.labels.unique()) == len(sizes)
    for part in (held, whole.fraction(share)):
        assert (abs(part.labels.bincount().numpy() - share * np.array(sizes)) <= 1).all()
    assert set(whole.fraction(share / 2).rows) <= set(whole.fraction(share).rows)


@given(st.integers(4, 90), st.integers(1, 12), st.sampled_from([1, 2, 4]))
def test_training_batches_are_full_cover_the_set_and_repeat_nothing_within(samples, per_rank, ranks):
    orders = [ShuffledOrder(samples, per_rank * ranks, rank=rank, world_size=ranks) for rank in range(ranks)]
    steps = np.concatenate([np.stack(order.batches(3)) for order in orders], axis=1)
    assert steps.shape == (len(orders[0]), min(per_rank, samples // ranks) * ranks)
    assert set(steps.flat) == set(range(samples))
    assert all(len(set(step)) == len(step) for step in steps)
    assert np.array_equal(steps, ShuffledOrder(samples, steps.shape[1]).batches(3))


@given(st.integers(1, 90), st.integers(1, 20), st.integers(1, 5))
def test_evaluation_gives_each_sample_to_one_rank(samples, batch_size, ranks):
    orders = [SequentialOrder(samples, batch_size, rank=rank, world_size=ranks) for rank in range(ranks)]
    assert [row for order in orders for batch in order.batches(0) for row in batch] == list(range(samples))
    assert all(len(order) == len(order.batches(0)) for order in orders)


def test_impossible_requests_are_refused():
    for request, message in (
        (lambda: ShuffledOrder(100, 10, world_size=4), "multiple of the number of processes"),
        (lambda: ShuffledOrder(1, 2, world_size=2), "too few"),
        (lambda: split_with([4]).fraction(10), "at most 1"),
        (lambda: split_with([4]).limit(0), "positive"),
        (lambda: split_with([4]).hold_out(1), "between 0 and 1"),
    ):
        with pytest.raises(FastbinError, match=message):
            request()
