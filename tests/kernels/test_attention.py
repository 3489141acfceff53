"""The attention kernel against float64. No torch here: this file also runs under sanitizers."""

import numpy as np
import pytest

from rnnserve import additive_attention
from rnnserve.api.errors import InputError
from rnnserve.compiled import _kernels


def reference(query, keys, values, v, mask=None):
    query, keys, values = (array.astype(np.float64) for array in (query, keys, values))
    if v is None:
        scores = query @ keys.transpose(0, 2, 1)
    else:
        scores = np.tanh(query[:, :, None] + keys[:, None]) @ v.astype(np.float64)
    if mask is not None:
        mask = np.broadcast_to(mask[:, None] if mask.ndim == 2 else mask, scores.shape)
        scores = np.where(mask.all(-1, keepdims=True), 0, np.where(mask, -np.inf, scores))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights @ values, weights


def arrays(batch, queries, length, size, value_size, scale=1.0):
    normal = np.random.default_rng([batch, queries, length, size]).normal
    return (
        normal(0, scale, (batch, queries, size)).astype(np.float32),
        normal(0, scale, (batch, length, size)).astype(np.float32),
        normal(0, 1, (batch, length, value_size)).astype(np.float32),
        normal(0, 3 / size**0.5, size).astype(np.float32),
    )


def assert_matches(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-5, rtol=0)


@pytest.mark.parametrize("scale", [0.01, 1, 10, 14, 100, 1e30])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 1),
        (2, 3, 1, 7, 5),
        (3, 5, 17, 33, 129),
        (2, 5, 30, 256, 256),
        (1, 2, 301, 1000, 3),
    ],
)
def test_it_is_within_1e_5_of_float64(shape, scale):
    given = arrays(*shape, scale)
    assert_matches(additive_attention(*given), reference(*given))


def test_a_query_has_the_same_bits_whatever_shares_its_sentence():
    query, keys, values, v = arrays(1, 13, 11, 70, 90)
    query[0, 2] *= 100
    together = additive_attention(query, keys, values, v)[0]
    for count in range(1, 6):
        for first in range(8):
            part = additive_attention(query[:, first : first + count], keys, values, v)[0]
            np.testing.assert_array_equal(part, together[:, first : first + count])


@pytest.mark.parametrize("offset", [20, 42, 44, 500])
def test_huge_arguments_that_cancel_are_exact(offset):
    query, keys, values, v = arrays(2, 3, 9, 40, 6, 0.2)
    given = (query + offset, keys - offset, values, v)
    assert_matches(additive_attention(*given), reference(*given))


@pytest.mark.parametrize("shape", [(3, 11), (3, 1, 11), (3, 4, 11)])
def test_true_hides_and_a_fully_hidden_row_is_uniform(shape):
    given = arrays(3, 4, 11, 20, 6)
    mask = np.random.default_rng(0).random(shape) < 0.4
    mask[1] = True
    context, weights = additive_attention(*given, mask)
    assert_matches((context, weights), reference(*given, mask))
    np.testing.assert_allclose(weights[1], 1 / 11)
    assert not weights[0][np.broadcast_to(mask[0], (4, 11))].any()


def test_any_layout_and_float_type_gives_the_same():
    query, keys, values, v = arrays(2, 3, 5, 9, 4)
    context, weights = additive_attention(query, keys, values, v)
    other = additive_attention(query[:, 1], np.asfortranarray(keys), values.astype(float), v[None])
    np.testing.assert_array_equal(other[0], context[:, 1])
    np.testing.assert_array_equal(other[1], weights[:, 1])
    assert additive_attention(query[:, :0], keys, values, v)[0].shape == (2, 0, 4)


@pytest.mark.parametrize(
    ("index", "wrong", "named"),
    [
        (0, np.zeros((2, 3, 8)), "Project the query"),
        (2, np.zeros((2, 4, 4)), "expected query"),
        (3, np.zeros((3, 3)), "expected query"),
        (1, np.full((2, 5, 9), "a"), "real numbers"),
        (4, np.zeros((2, 5)), "boolean"),
        (4, np.zeros((2, 4), bool), r"\[2, 5\]"),
    ],
)
def test_wrong_arrays_are_named(index, wrong, named):
    given = [*arrays(2, 3, 5, 9, 4), None]
    given[index] = wrong
    with pytest.raises(InputError, match=named):
        additive_attention(*given)


@pytest.mark.parametrize("additive", [True, False])
def test_the_pool_serves_shared_ragged_and_reused_slots(additive):
    query, keys, values, v = arrays(3, 1, 90, 37, 19, 0.5)
    v = v if additive else None
    pool = _kernels.Pool(4, 37, 19, v)
    pool.write(3, keys[1] * 100, values[1])
    pool.release(3)
    lengths, slots = {3: 5, 0: 90, 2: 1}, np.array([3, 3, 0, 2], np.int32)
    for index, (slot, length) in enumerate(lengths.items()):
        pool.write(slot, keys[index, :length], values[index, :length])
    context, weights = np.empty((4, 19), np.float32), np.empty((4, 90), np.float32)
    rows = [0, 0, 1, 2]
    pool.attend(query[rows, 0], slots, context, weights)
    hidden = np.arange(90) >= np.array([5, 5, 90, 1])[:, None]
    expected = reference(query[rows], keys[rows], values[rows], v, hidden)
    assert_matches((context[:, None], weights[:, None]), expected)


def test_the_pool_checks_its_boundary():
    query, keys, values, v = arrays(1, 1, 6, 8, 4)
    pool = _kernels.Pool(2, 8, 4, v)
    pool.write(0, keys[0], values[0])

    def attend(slot, width=6):
        outputs = np.empty((1, 4), np.float32), np.empty((1, width), np.float32)
        pool.attend(query[0], np.array([slot], np.int32), *outputs)

    for wrong in (
        lambda: attend(1),
        lambda: attend(2),
        lambda: attend(-1),
        lambda: attend(0, width=5),
        lambda: pool.write(2, keys[0], values[0]),
        lambda: pool.write(0, keys[0, :5], values[0]),
        lambda: pool.write(0, keys[0, :0], values[0, :0]),
        lambda: pool.release(-1),
        lambda: _kernels.Pool(2, 9, 4, v),
    ):
        with pytest.raises(ValueError):
            wrong()
