"""Measures bundles on one test set: sacreBLEU's scores, what changed, size and speed."""

import logging
import time
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF
from sacrebleu.significance import PairedTest

from rnnserve.api.options import Options
from rnnserve.translate.translator import Translator

MAX_LINES = 20_000  # the bootstrap holds a thousand copies of each line's statistics
RESAMPLES = 1000
_WARM_UP_LINES = 16


class Output(NamedTuple):
    name: str
    precision: str
    backend: str
    threads: int
    size: int
    seconds: float
    texts: Sequence[str]


class Metric(Struct):
    score: float
    p_value: float | None  # of the difference from the first bundle


class Change(Struct):
    line: int
    source: str
    first: str
    this: str


class Result(Struct):
    bundle: str
    precision: str
    backend: str
    threads: int
    bytes: int
    lines_per_s: float
    bleu: Metric
    chrf: Metric
    changes: list[Change]


class Evaluation(Struct):
    lines: int
    signatures: dict[str, str]  # sacreBLEU's, by metric
    results: list[Result]


def run(name: str, translator: Translator, sources: Sequence[str], options: Options) -> Output:
    list(translator.translate_each(sources[:_WARM_UP_LINES], options))
    started = time.perf_counter()
    texts = [result.text for result in translator.translate_each(sources, options)]
    seconds = time.perf_counter() - started
    manifest, engine = translator.bundle.manifest, translator.engine
    size = sum(file.size for file in manifest.files.values())
    return Output(
        name, manifest.precision, engine.backend_name, engine.threads, size, seconds, texts
    )


def compare(
    outputs: Sequence[Output],
    sources: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenize: str,
    lowercase: bool,
) -> Evaluation:
    logging.getLogger("sacrebleu").setLevel(logging.ERROR)
    references = list(map(_composed, references))
    systems = [(str(index), _composed(output.texts)) for index, output in enumerate(outputs)]
    metrics = {
        "BLEU": BLEU(lowercase=lowercase, tokenize=tokenize, references=references),
        "chrF": CHRF(lowercase=lowercase, references=references),
    }
    if len(outputs) == 1:
        columns = [
            [Metric(m.corpus_score(systems[0][1], None).score, None)] for m in metrics.values()
        ]
        signatures = [metric.get_signature() for metric in metrics.values()]
    else:
        named, table = PairedTest(systems, metrics, None, "bs", RESAMPLES)()
        signatures = list(named.values())
        columns = [[Metric(float(r.score), r.p_value) for r in table[name]] for name in named]  # type: ignore[union-attr]
    for first, *others in columns:
        for other in others:
            if other.score == first.score:  # sacreBLEU calls no difference at all significant
                other.p_value = 1.0
    results = []
    for output, bleu, chrf in zip(outputs, *columns, strict=True):
        lines = enumerate(zip(sources, outputs[0].texts, output.texts, strict=True), 1)
        changes = [Change(number, *texts) for number, texts in lines if texts[1] != texts[2]]
        name, precision, backend, threads, size, seconds, _ = output
        rate = len(sources) / seconds
        results.append(Result(name, precision, backend, threads, size, rate, bleu, chrf, changes))
    return Evaluation(len(sources), dict(zip(metrics, map(str, signatures), strict=True)), results)


def _composed(texts: Sequence[str]) -> Sequence[str]:
    """sacreBLEU takes the two spellings of an accented letter for different ones."""
    return [unicodedata.normalize("NFC", text) for text in texts]
