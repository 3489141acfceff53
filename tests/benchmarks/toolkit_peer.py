"""Trains or times a toolkit's own model. `toolkits.py` runs it in that toolkit's environment.

A timing is on one thread, with tokenising and without loading, and ends in a line of JSON.
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path

from tests.benchmarks.workload import MAX_LENGTH

TRAINING = {
    "encoder_type": "brnn",
    "layers": 1,
    "word_vec_size": 256,
    "global_attention": "mlp",
    "optim": "adam",
    "learning_rate": 0.003,
    "batch_size": 32,
    "train_steps": 500,
    "seed": 1,
    "save_data": "run",
    "save_model": "model",
    "overwrite": True,
    "bucket_size": 30000,
    "src_vocab": "./vocab.src",
    "tgt_vocab": "./vocab.tgt",
}


def train(source, target, **settings):
    from tests.fixtures.make_opennmt import run, write_config

    write_config(TRAINING | settings | {"data": {"all": {"path_src": source, "path_tgt": target}}})
    run("onmt.bin.build_vocab", "-config train.yaml -n_sample -1")
    run("onmt.bin.train", "-config train.yaml")


def train_copying(source, target):
    sizes = {"rnn_size": 256, "src_vocab_size": 4000, "tgt_vocab_size": 4000}
    train(source, target, copy_attn=True, reuse_copy_attn=True, **sizes)


def train_recipe():
    """A model of the usual size, on two invented languages that translate word for word."""
    import sentencepiece

    dice = random.Random(0)
    syllables = ["".join(each) for each in itertools.product("bdfgklmnprstvz", "aeiou")]
    lexicon = [
        ["".join(dice.choices(syllables, k=dice.randint(1, 4))) for _ in "st"] for _ in range(3000)
    ]
    odds = list(itertools.accumulate(1 / rank for rank in range(2, len(lexicon) + 2)))
    sentences = [
        dice.choices(lexicon, cum_weights=odds, k=dice.randint(5, 22)) for _ in range(21000)
    ]
    parts = {"source.txt": (0, sentences[:1000]), "train.src": (0, sentences[1000:])}
    for name, (side, some) in (parts | {"train.tgt": (1, sentences[1000:])}).items():
        Path(name).write_text("".join(" ".join(w[side] for w in each) + " .\n" for each in some))
    sentencepiece.SentencePieceTrainer.train(
        input="train.src,train.tgt", model_prefix="spm", model_type="bpe", vocab_size=4000
    )
    pieces = dict.fromkeys(["src_subword_model", "tgt_subword_model"], "spm.model")
    settings = {"hidden_size": 256, "share_vocab": True, "num_workers": 0, "train_steps": 1000}
    train("train.src", "train.tgt", transforms=["sentencepiece"], **pieces, **settings)


def load_opennmt(folder, beam, batch):
    import sentencepiece
    from onmt.bin.translate import _get_parser
    from onmt.inference_engine import InferenceEnginePY

    pieces = sentencepiece.SentencePieceProcessor(str(next(folder.glob("*.model"))))
    flags = f"-src unused -output {os.devnull} -beam_size {beam} -batch_size {batch}"
    flags += f" -batch_type sents -max_length {MAX_LENGTH} -max_length_ratio 0"
    options = _get_parser().parse_args([*flags.split(), "-model", str(next(folder.glob("*.pt")))])
    options._all_transform = []
    engine = InferenceEnginePY(options)

    def translate(lines):
        split = [" ".join(each) for each in pieces.encode(lines, out_type=str, num_threads=1)]
        return [pieces.decode(best[0].split()) for best in engine.infer_list(split)[1]]

    return translate


def load_copy(model, beam, batch):
    from onmt.bin.translate import _get_parser
    from onmt.translate.translator import build_translator

    flags = f"-src unused -output {os.devnull} -beam_size {beam} -max_length {MAX_LENGTH}"
    options = _get_parser().parse_args([*flags.split(), "-model", str(model)])
    translator = build_translator(options, report_score=False)
    return lambda lines: [best[0] for best in translator.translate(lines, batch_size=batch)[1]]


def load_joeynmt(folder, beam, batch):
    from joeynmt import config, prediction

    os.chdir(folder)
    stated = config.load_config(Path("config.yaml"))
    stated["model_dir"] = "."
    stated["testing"] |= {"beam_size": beam, "max_output_length": MAX_LENGTH}
    stated["testing"] |= {"batch_size": batch, "batch_type": "sentence"}
    settings = config.parse_global_args(stated, rank=0, mode="translate")
    model, *_, data = prediction.prepare(settings, rank=0, mode="translate")
    device = {"device": settings.device, "n_gpu": 0, "autocast": settings.autocast}

    def translate(lines):
        data.reset_cache()
        for line in lines:
            data.set_item(line)
        return prediction.predict(model=model, data=data, args=settings.test, **device)[2]

    return translate


def load_stanza(model, *_):
    from stanza import Document

    from tests.fixtures.make_stanza import pipeline

    lemmatise = pipeline(model, Path(tempfile.mkdtemp()))

    def document(lines):
        words = [dict(zip(("text", "upos"), line.split("\t"), strict=True)) for line in lines]
        sentences = [words[at : at + 20] for at in range(0, len(words), 20)]
        return Document([[w | {"id": i} for i, w in enumerate(s, 1)] for s in sentences])

    return document, lambda made: lemmatise(made).get("lemma")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="a toolkit, train_copying or train_recipe")
    parser.add_argument("model", type=Path)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--beam", type=int, default=1)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--lines", type=int)
    args = parser.parse_args()
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    if args.job.startswith("train"):
        args.model.mkdir(parents=True, exist_ok=True)
        os.chdir(args.model)
        globals()[args.job](*args.files)
        return
    import torch

    torch.set_num_threads(1)
    lines = Path(args.files[0]).read_text(encoding="utf-8").splitlines()[: args.lines]
    loaded = globals()[f"load_{args.job}"](args.model.resolve(), args.beam, args.batch)
    # A pipeline has its document before it lemmatises, so making that is not timed.
    prepare, translate = loaded if args.job == "stanza" else (list, loaded)
    translate(prepare(lines[:8]))
    order = sorted(range(len(lines)), key=lambda index: len(lines[index]))
    given = prepare([lines[index] for index in order])
    started = time.perf_counter()
    found = dict(zip(order, translate(given), strict=True))
    seconds = time.perf_counter() - started
    print(json.dumps({"wall_s": seconds, "texts": [found[index] for index in range(len(lines))]}))


if __name__ == "__main__":
    main()
