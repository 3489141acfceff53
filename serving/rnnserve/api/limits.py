"""What one translator accepts, and how much it works on at once."""

import dataclasses
from dataclasses import dataclass

from rnnserve.api.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A bundle's own limits on source length, beam and batch also apply."""

    max_bytes: int = 1_000_000  # of UTF-8 text in one request
    max_sentences: int = 1024  # in one request
    max_source_tokens: int = 1024  # in one sentence
    max_output_tokens: int = 4096  # in one sentence
    max_beam: int = 32  # also bounds n_best and top_k
    max_queue: int = 4096  # sentences waiting for a slot
    max_batch: int = 64  # sentences that one thread decodes at once

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not isinstance(value, int) or not 1 <= value < 2**31:
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


# For a command that shares its process with nobody: only the bundle bounds the source and the beam.
OWN_LIMITS = Limits(max_source_tokens=1 << 16, max_beam=256)


def too_many_sentences(limits: Limits) -> InputError:
    return InputError(
        f"the request has more than the limit of {limits.max_sentences:,} sentences "
        "(max_sentences). Send fewer at a time. In Python, translate_each takes any number."
    )
