"""Turns a step's outputs into a log-probability for each token.

`softmax`: they are the log-softmax of the `logits`, [R, V].

`plain`: they are the `logits` as they stand, which need not add up to one.

`copy`: `logits` are the log-probabilities of generating each token, and `copies`, [R, M], are the
probabilities of copying each position. A sentence's `copy_tokens` say which token each position
stands for. An id of V or more is a word outside the vocabulary.
"""

from collections.abc import Sequence

import numpy as np

from rnnserve.backends.contract import Floats, Ints


def with_copies(
    logits: Floats, copies: Floats, copy_tokens: Sequence[Ints], unknown: int | None
) -> Floats:
    """[R, V + M] log-probabilities. `copy_tokens` has an array for each row."""
    rows, vocabulary = logits.shape
    copied = np.zeros((rows, vocabulary + copies.shape[1]), np.float32)
    for row, tokens in enumerate(copy_tokens):
        if unknown is not None:
            copied[row, tokens[tokens >= vocabulary]] = np.exp(logits[row, unknown])
        np.add.at(copied[row], tokens, copies[row, : len(tokens)])
    with np.errstate(divide="ignore"):
        scores = np.log(copied)
    np.logaddexp(scores[:, :vocabulary], logits, out=scores[:, :vocabulary])
    return scores
