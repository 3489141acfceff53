"""Finds the sentences of a document."""

import re
from collections.abc import Iterator

import sentencex

# Every line break ends a sentence, so that lists, headings and paragraphs keep their shape.
_LINE = re.compile(r"\S[^\n\r\v\f\x1c-\x1e\x85\u2028\u2029]*")

# The library's time grows faster than its input, so it gets a long line a window at a time.
_WINDOW = 1 << 14


def sentence_spans(text: str, language: str) -> Iterator[tuple[int, int]]:
    """Code point ranges in order, with nothing but white space outside them."""
    for line in _LINE.finditer(text):
        start = line.start()
        for end in _sentence_ends(text, start, line.end(), language):
            part = text[start:end]
            if not part.isspace():
                yield end - len(part.lstrip()), start + len(part.rstrip())
            start = end


def _sentence_ends(text: str, start: int, stop: int, language: str) -> Iterator[int]:
    while start < stop:
        window = text[start : min(start + _WINDOW, stop)]
        found = sentencex.get_sentence_boundaries(language, window)
        ends = sorted({b["end_index"] for b in found if 0 < b["end_index"] < len(window)})
        if start + len(window) == stop or not ends:
            ends.append(len(window))
        yield from (start + end for end in ends)
        start += ends[-1]
