"""One text of a request: its sentences for the engine, and its translation from theirs."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from rnnserve.api.errors import InputError
from rnnserve.api.limits import Limits, too_many_sentences
from rnnserve.api.options import Options
from rnnserve.api.results import Alignment, AttentionMap, FinishReason, Hypothesis, Translation
from rnnserve.backends.contract import Floats
from rnnserve.engine.search import Decoded, DecodedHypothesis, Sentence
from rnnserve.tokenizers.codec import Codec
from rnnserve.translate.spans import Span, group_words, piece_spans

# No real token averages more characters, so a longer sentence is refused without tokenising it.
_CHARACTERS_PER_TOKEN = 64


class Codecs(NamedTuple):
    source: Codec
    target: Codec


class Segment:
    def __init__(
        self,
        codecs: Codecs,
        text: str,
        start: int,
        pieces: list[str],
        prefix: list[str],
        sentence: Sentence,
    ) -> None:
        self.sentence = sentence
        self.start = start  # where `text` stands in the caller's
        self.end = start + len(text)
        self._source, self._target = codecs
        self._text = text
        self._pieces = pieces
        self._prefix = prefix

    def output_pieces(self, tokens: Sequence[int], attention: Floats | None) -> list[str]:
        pieces = self._target.spell(tokens)
        # The caller's own spelling of the prefix, so that its unknown words are kept.
        forced = min(len(self._prefix), len(pieces))
        pieces[:forced] = self._prefix[:forced]
        if self.sentence.options.replace_unknown and attention is not None:
            for index in range(forced, len(pieces)):
                if tokens[index] == self._target.tokenizer.unknown:
                    self._copy_from_source(pieces, index, attention[index])
        return pieces

    def attention_map(self, decoded: DecodedHypothesis, pieces: list[str]) -> AttentionMap:
        assert decoded.attention is not None
        tokenizer, spell = self._source.tokenizer, self._source.spell
        source = (*spell(tokenizer.prefix), *self._pieces, *spell(tokenizer.suffix))
        target = (*pieces, *(self._target.tokens[t] for t in decoded.tokens[len(pieces) :]))
        return AttentionMap(source, target, tuple(map(tuple, decoded.attention.tolist())))

    def alignments(
        self, decoded: DecodedHypothesis, pieces: list[str], text: str, at: int
    ) -> list[Alignment]:
        """`text` is what `pieces` print, and stands at offset `at` of the whole translation."""
        assert decoded.attention is not None
        sources = group_words(self._spans, self._text)
        if not sources:
            return []
        weights = decoded.attention[:, len(self._source.tokenizer.prefix) :]
        found = []
        for (start, end), rows in group_words(piece_spans(self._target, pieces, text), text):
            mean = weights[rows].mean(axis=0).tolist()
            shares = [sum(mean[column] for column in columns) for _, columns in sources]
            weight = max(shares)
            first, last = sources[shares.index(weight)][0]
            found.append(
                Alignment(self.start + first, self.start + last, at + start, at + end, weight)
            )
        return found

    @cached_property
    def _spans(self) -> list[Span | None]:
        return piece_spans(self._source, self._pieces, self._text)

    def _copy_from_source(self, pieces: list[str], index: int, row: Floats) -> None:
        weights = row[len(self._source.tokenizer.prefix) :].tolist()
        choices = [
            (weight, span) for weight, span in zip(weights, self._spans, strict=False) if span
        ]
        if choices:
            start, end = max(choices, key=lambda choice: choice[0])[1]
            starts_word = start == 0 or self._text[start - 1].isspace()
            previous = pieces[index - 1] if index else None
            pieces[index] = self._target.splitter.adopt(
                self._text[start:end], starts_word, previous
            )


class Passage:
    """It has no segments if there is nothing to translate, and several only as a document."""

    def __init__(
        self, codecs: Codecs, text: str, options: Options, prefix: list[str], limits: Limits
    ) -> None:
        self._text = text
        self._options = options
        self._target = codecs.target
        self.segments: list[Segment] = []
        spans: Iterable[tuple[int, int]] = ((0, len(text)),)
        if options.document:
            from rnnserve.translate.documents import sentence_spans

            spans = sentence_spans(text, codecs.source.language)
        for count, (start, end) in enumerate(spans):
            if count == limits.max_sentences:
                raise too_many_sentences(limits)
            part = text[start:end]
            if pieces := source_pieces(codecs.source, part, limits):
                ids = codecs.source.enclose(codecs.source.look_up(pieces))
                sentence = Sentence(ids, options, codecs.target.look_up(prefix) if prefix else ())
                self.segments.append(Segment(codecs, part, start, pieces, prefix, sentence))
                prefix = []

    def gap(self, index: int) -> str:
        """The white space before a segment, or after the last one."""
        if not self._options.document:
            return ""
        start = self.segments[index - 1].end if index else 0
        return self._text[
            start : self.segments[index].start if index < len(self.segments) else None
        ]

    def translation(self, decoded: Sequence[Decoded]) -> Translation:
        """A document's k-th hypothesis joins the k-th of each sentence, or its last."""
        if len(decoded) == 1:  # the usual case, kept short
            found, queue_seconds, compute_seconds = decoded[0]
            hypotheses = tuple([self._hypothesis((each,)) for each in found])
            source_tokens = len(self.segments[0].sentence.source)
            return Translation(hypotheses, source_tokens, queue_seconds, compute_seconds)
        ranks = range(max((len(d.hypotheses) for d in decoded), default=1))
        ranked = (
            [d.hypotheses[min(rank, len(d.hypotheses) - 1)] for d in decoded] for rank in ranks
        )
        queue_seconds = min((d.queue_seconds for d in decoded), default=0.0)
        total_seconds = max((d.queue_seconds + d.compute_seconds for d in decoded), default=0.0)
        return Translation(
            tuple(map(self._hypothesis, ranked)),
            sum(len(segment.sentence.source) for segment in self.segments),
            queue_seconds,
            total_seconds - queue_seconds,
        )

    def _hypothesis(self, parts: Sequence[DecodedHypothesis]) -> Hypothesis:
        text, score, log_probability, count, ended = self.gap(0), 0.0, 0.0, 0, True
        alignments: list[Alignment] = []
        maps: list[AttentionMap] = []
        for index, decoded in enumerate(parts):
            segment = self.segments[index]
            pieces = segment.output_pieces(decoded.tokens, decoded.attention)
            said = self._target.join(pieces)
            if self._options.alignments:
                alignments += segment.alignments(decoded, pieces, said, len(text))
            if self._options.attention:
                maps.append(segment.attention_map(decoded, pieces))
            text += said + self.gap(index + 1)
            score += decoded.score
            log_probability += decoded.log_probability
            count += len(pieces)
            ended &= decoded.ended
        reason: FinishReason = "end" if ended else "length"
        return Hypothesis(
            text, score, log_probability, reason, count, tuple(alignments), tuple(maps)
        )


def source_pieces(codec: Codec, text: str, limits: Limits) -> list[str]:
    added = len(codec.tokenizer.prefix) + len(codec.tokenizer.suffix)
    pieces = _split_within(codec, text, limits.max_source_tokens - added)
    if pieces is None:
        raise InputError(
            f"a sentence is longer than the limit of {limits.max_source_tokens:,} tokens "
            "(max_source_tokens). Split it; the document option does so at full stops."
        )
    return pieces


def target_pieces(codec: Codec, text: str, limits: Limits, what: str) -> list[str]:
    """Leaves room for the end token."""
    pieces = _split_within(codec, text, limits.max_output_tokens - 1)
    if pieces is None:
        raise InputError(
            f"{what} is longer than the limit of {limits.max_output_tokens:,} tokens "
            "(max_output_tokens). Shorten it."
        )
    return pieces


def _split_within(codec: Codec, text: str, limit: int) -> list[str] | None:
    if len(text) > limit:
        text = text.strip()
        if len(text) > (limit + 1) * _CHARACTERS_PER_TOKEN or len(text.split()) > 2 * limit:
            return None
    pieces = codec.split(text)
    return pieces if len(pieces) <= max(limit, 0) else None
