"""How to decode: one frozen value that travels from the edge to the search."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from rnnserve.api.errors import InputError

_LARGEST_COUNT = 2**31 - 1

# Lowest and highest value of each numeric option.
_WHOLE = {
    "beam": (1, _LARGEST_COUNT),
    "n_best": (1, _LARGEST_COUNT),
    "max_length": (1, _LARGEST_COUNT),
    "min_length": (0, _LARGEST_COUNT),
    "no_repeat_ngram": (0, _LARGEST_COUNT),
    "top_k": (0, _LARGEST_COUNT),
    "seed": (0, 2**64 - 1),
}
_FRACTIONAL = {
    "length_penalty": (0, 10),
    "coverage_penalty": (0, 100),
    "repetition_penalty": (1, 100),
    "temperature": (0, 100),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """`None` takes the bundle's default, which is its toolkit's. Lengths count tokens."""

    beam: int | None = None
    n_best: int = 1
    max_length: int | None = None  # replaces the limit that is tied to the source's length
    min_length: int | None = None
    length_penalty: float | None = None  # the exponent in the toolkit's own formula
    coverage_penalty: float = 0.0  # beta of Wu et al. (2016)
    repetition_penalty: float = 1.0  # multiplies the log-probability of a token already used
    no_repeat_ngram: int = 0
    temperature: float = 0.0  # above zero, draws `n_best` samples in place of a search
    top_k: int = 0  # samples from this many tokens only; zero means all
    seed: int | None = None  # without one, samples differ from call to call
    prefix: str = ""  # the translation starts with this text
    replace_unknown: bool = False  # copies the most attended source piece over an unknown one
    alignments: bool = False
    attention: bool = False
    document: bool = False  # splits each text into sentences, keeping its white space

    def __post_init__(self) -> None:
        for name, bounds in _WHOLE.items():
            self._check_number(name, Integral, "a whole number", *bounds)
        for name, bounds in _FRACTIONAL.items():
            self._check_number(name, Real, "a number", *bounds)
        for name in ("replace_unknown", "alignments", "attention", "document"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if not isinstance(self.prefix, str):
            raise InputError(f"prefix must be text, not {type(self.prefix).__name__}.")
        if self.temperature and (self.beam or 1) > 1:
            raise InputError("sampling takes no beam. Leave out either temperature or beam.")
        if self.top_k and not self.temperature:
            raise InputError("top_k applies to sampling only. Set a temperature above 0.")
        if not self.temperature and self.beam is not None and self.n_best > self.beam:
            raise InputError(f"n_best {self.n_best} needs a beam of at least {self.n_best}.")
        if (self.min_length or 0) > (self.max_length or math.inf):
            raise InputError(f"min_length {self.min_length} is above max_length {self.max_length}.")

    def _check_number(self, name: str, kind: type, noun: str, low: int, high: int) -> None:
        value = getattr(self, name)
        if value is None and self.__dataclass_fields__[name].default is None:
            return
        # The first test spares the usual types a slow abstract-class check.
        fits = type(value) is int or (isinstance(value, kind) and not isinstance(value, bool))
        if not (fits and low <= value <= high):
            span = f"of at least {low}" if high == _LARGEST_COUNT else f"from {low} to {high}"
            raise InputError(f"{name} must be {noun} {span}, not {value!r}.")


_DEFAULTS = Options()


def merge_options(options: Options | None, fields: Mapping[str, Any]) -> Options:
    """`options` with keyword arguments laid over it."""
    if options is None:
        options = _DEFAULTS
    elif not isinstance(options, Options):
        raise InputError(f"options must be an Options, not {type(options).__name__}.")
    if not fields:
        return options
    names = Options.__dataclass_fields__
    for name in fields:
        if name not in names:
            raise InputError(f"there is no option {name!r}. The options are {', '.join(names)}.")
    return replace(options, **fields)
