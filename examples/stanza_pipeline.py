"""A Stanza pipeline whose lemmatiser is a bundle.

rnnserve export ~/stanza_resources/sv/lemma/talbanken_nocharlm.pt -o sv-lemma
python examples/stanza_pipeline.py sv sv-lemma "Barnen läste böckerna."
"""

import sys

import stanza
from stanza.pipeline.processor import ProcessorVariant, register_processor_variant

from rnnserve import Translator


@register_processor_variant("lemma", "rnnserve")
class BundleLemmatiser(ProcessorVariant):
    OVERRIDE = True  # Stanza then loads no lemmatiser of its own

    def __init__(self, config):
        self.translator = Translator(config["bundle"])

    def process(self, document):
        words = list(document.iter_words())
        size = self.translator.limits.max_sentences
        for start in range(0, len(words), size):
            batch = words[start : start + size]
            lines = [f"{word.text}\t{word.upos or '_'}" for word in batch]
            for word, lemma in zip(batch, self.translator.translate(lines), strict=True):
                word.lemma = lemma.text
        return document


if __name__ == "__main__":
    language, bundle, text = sys.argv[1:]
    pipeline = stanza.Pipeline(
        language, processors="tokenize,pos,lemma", lemma_with_rnnserve=True, lemma_bundle=bundle
    )
    for word in pipeline(text).iter_words():
        print(word.text, word.upos, word.lemma, sep="\t")
