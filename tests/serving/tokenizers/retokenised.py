"""A tiny random model behind each of the small tokenizers."""

from msgspec.structs import replace

from rnnserve.bundle.reader import open_bundle
from rnnserve.bundle.writer import seal
from rnnserve.tokenizers.codec import save_side
from tests.serving.tokenizers.small_tokenizers import parts
from tests.support import tiny_bundle


def retokenised_bundle(folder, name):
    tokenizer, tokens, subwords = parts(name)
    path = tiny_bundle(folder, source_vocabulary=len(tokens), target_vocabulary=len(tokens))
    manifest = open_bundle(path).manifest
    for side in ("source", "target"):
        save_side(path, side, tokens, subwords)
    seal(path, replace(manifest, source=tokenizer, target=replace(tokenizer, suffix=())))
    return path
