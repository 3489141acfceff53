"""Times Stanza's lemmatiser or an OpenNMT-py 2.3 copy model, on one thread. Prints JSON.

Run it from the repository's root, with the Python of an environment that has the toolkit.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

TRAINING = {
    "encoder_type": "brnn",
    "layers": 1,
    "rnn_size": 256,
    "word_vec_size": 256,
    "seed": 1,
    "global_attention": "mlp",
    "copy_attn": True,
    "reuse_copy_attn": True,
    "optim": "adam",
    "learning_rate": 0.003,
    "batch_size": 32,
    "train_steps": 500,
    "overwrite": True,
    "src_vocab_size": 4000,
    "tgt_vocab_size": 4000,
    "save_data": "run",
    "save_model": "model",
    "src_vocab": "./vocab.src",
    "tgt_vocab": "./vocab.tgt",
    "bucket_size": 30000,
}


def train_copying(folder, source, target):
    from tests.fixtures.make_opennmt import run, write_config

    os.chdir(folder)
    write_config(TRAINING | {"data": {"corpus": {"path_src": source, "path_tgt": target}}})
    run("onmt.bin.build_vocab", "-config train.yaml -n_sample -1")
    run("onmt.bin.train", "-config train.yaml")


def load_copying(model, beam):
    from onmt.bin.translate import _get_parser
    from onmt.translate.translator import build_translator

    flags = f"-model {model} -src unused -output {os.devnull} -beam_size {beam} -max_length 100"
    translator = build_translator(_get_parser().parse_args(flags.split()), report_score=False)
    return lambda lines: [best[0] for best in translator.translate(lines, batch_size=32)[1]]


def load_stanza(model, _):
    from stanza import Document

    from tests.fixtures.make_stanza import pipeline

    lemmatise = pipeline(model, Path(tempfile.mkdtemp()))

    def run(lines):
        words = [dict(zip(("text", "upos"), line.split("\t"), strict=True)) for line in lines]
        sentences = [words[at : at + 20] for at in range(0, len(words), 20)]
        document = Document([[w | {"id": i} for i, w in enumerate(s, 1)] for s in sentences])
        started = time.perf_counter()  # a pipeline has its document already
        return lemmatise(document).get("lemma"), started

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["stanza", "copy", "train"])
    parser.add_argument("model")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--beam", type=int, default=1)
    args = parser.parse_args()
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    if args.job == "train":
        return train_copying(args.model, *args.files)
    import torch

    torch.set_num_threads(1)
    lines = Path(args.files[0]).read_text(encoding="utf-8").splitlines()
    run = (load_stanza if args.job == "stanza" else load_copying)(args.model, args.beam)
    run(lines[:8])
    started, texts = time.perf_counter(), run(lines)
    if args.job == "stanza":
        texts, started = texts
    print(json.dumps({"wall_s": time.perf_counter() - started, "texts": texts}))
    return None


if __name__ == "__main__":
    main()
