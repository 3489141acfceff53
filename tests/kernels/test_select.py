"""Fused log-softmax, constraints and top-k against NumPy."""

import numpy as np
import pytest

from rnnserve.backends.contract import Rows
from rnnserve.compiled import _kernels


def ints(values):
    return np.array(values, np.int32)


def rows(count, top_k, **constraints):
    return Rows(*[ints([0] * count)] * 3, top_k, **constraints)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


@pytest.mark.parametrize("width", [1, 3, 16, 31, 33, 64, 129, 4001])
@pytest.mark.parametrize("scale", [1, 300])
def test_top_k_is_sorted_with_ties_to_the_lower_id(width, scale):
    logits = (np.random.default_rng(width).normal(0, 3, (7, width)).round(1) * scale).astype("f4")
    tokens, found, _ = _kernels.select(logits, rows(7, 5))
    best = np.argsort(-logits, kind="stable")[:, :5]
    np.testing.assert_array_equal(tokens[:, :width], best)
    expected = np.take_along_axis(log_softmax(logits), best, 1)
    np.testing.assert_allclose(found[:, :width], expected, atol=2e-6 * scale, rtol=1e-6)
    assert (tokens[:, width:] == -1).all() and np.isneginf(found[:, width:]).all()


def test_constraints_act_after_normalising():
    logits = np.log(np.array([[0.5, 0.3, 0.2]] * 3, np.float32)) + 7
    constrained = rows(
        3,
        2,
        forced=ints([-1, 0, -1]),
        penalty_offsets=ints([0, 2, 3, 3]),
        penalty_tokens=ints([0, 1, 0]),
        penalty_factors=np.array([np.inf, 2, np.inf], np.float32),
    )
    tokens, found, _ = _kernels.select(logits, constrained)
    assert tokens.tolist() == [[2, 1], [0, -1], [0, 1]]
    np.testing.assert_allclose(np.exp(found), [[0.2, 0.09], [0.5, 0], [0.5, 0.3]], atol=1e-6)


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_samples_follow_the_tempered_distribution(temperature):
    count, logits = 20_000, np.linspace(-4, 2, 37, dtype=np.float32)
    sampled = rows(
        count,
        1,
        temperatures=np.full(count, temperature, np.float32),
        seeds=np.arange(count, dtype=np.uint64),
    )
    tokens, _, _ = _kernels.select(np.tile(logits, (count, 1)), sampled)
    expected = count * np.exp(log_softmax(logits / temperature))
    assert (
        np.abs(np.bincount(tokens[:, 0], minlength=37) - expected) < 4 * expected**0.5 + 2
    ).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 70, 99])
def test_a_row_that_is_not_finite_spoils_only_itself(poison, column):
    logits = np.zeros((2, 100), np.float32)
    logits[0, column] = poison
    tokens, found, _ = _kernels.select(logits, rows(2, 1))
    assert tokens.tolist() == [[-1], [0]] and np.isnan(found[0, 0])


@pytest.mark.parametrize(
    "wrong",
    [
        {"top_k": 0},
        {"forced": ints([9])},
        {"forced": ints([0, 0])},
        {"temperatures": np.ones(1, np.float32)},
        {"penalty_offsets": ints([0, 2])},
        {"penalty_offsets": ints([1, 0])},
        {"penalty_tokens": ints([-5])},
    ],
)
def test_indices_are_checked(wrong):
    valid = rows(
        1,
        1,
        penalty_offsets=ints([0, 1]),
        penalty_tokens=ints([0]),
        penalty_factors=np.ones(1, np.float32),
    )
    with pytest.raises(ValueError):
        _kernels.select(np.zeros((1, 9), np.float32), valid._replace(**wrong))
