"""A lemmatiser and a copy model against their toolkits, and an ensemble against one model."""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from rnnserve_export.importers.detection import import_checkpoint
from rnnserve_export.pipeline import export_bundle
from tests.benchmarks import offline_rig as rig
from tests.benchmarks.peers import PRECISIONS, prepare_peer
from tests.benchmarks.server_rig import print_table

LEMMATISER = rig.SHARED / "found" / "stanza-lemma" / "talbanken.pt"
PACKAGES = {
    "stanza": "stanza==1.15.1 emoji orjson udtools udapi regex colorama platformdirs",
    "copy": "OpenNMT-py==2.3.0 torchtext==0.5.0 subword-nmt safetensors",
}
ROUNDS = 3


def peer(peers, toolkit, *arguments):
    """Each toolkit is laid over the environment of OpenNMT-py 3, which has torch."""
    python, folder = prepare_peer("OpenNMT-py", peers)[1][0], peers / toolkit
    if not folder.exists():
        install = [python, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, *PACKAGES[toolkit].split()], check=True)
    command = [python, "-m", "tests.benchmarks.wider_peer", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)


def compounds(count):
    """Made of two words of the dictionary, with the second one's tag."""
    dictionary, dice = import_checkpoint(LEMMATISER).dictionary, random.Random(0)
    known = sorted(word for word in dictionary["*"] if word.isalpha() and word.islower())
    short = [word for word in known if 3 <= len(word) <= 8]
    made = {dice.choice(short) + dice.choice(short) for _ in range(count)} - set(known)
    return [f"{word}\t{dice.choice(['NOUN', 'NOUN', 'VERB', 'ADJ'])}" for word in sorted(made)]


def against(peers, toolkit, model, lines, beam, export):
    bundles, rounds = [export(model, precision) for precision in PRECISIONS], []
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(*lines, sep="\n", file=file, flush=True)
        for _ in range(ROUNDS):
            theirs = json.loads(
                peer(peers, toolkit, toolkit, model, file.name, "--beam", beam).splitlines()[-1]
            )
            limit = {"max_length": None} if toolkit == "stanza" else {}
            ours = [rig.time_bundle(bundle, lines, beam=beam, **limit) for bundle in bundles]
            rounds.append([len(lines) / theirs["wall_s"], *(run.rate for run in ours)])
    rates = list(map(statistics.median, zip(*rounds, strict=True)))
    ratios = [statistics.median(each[i] / each[0] for each in rounds) for i in (1, 2)]
    same = (sum(map(str.__eq__, theirs["texts"], run.texts)) for run in ours)
    cells = (f"{rate:,.0f} ({ratio:.1f}×)" for rate, ratio in zip(rates[1:], ratios, strict=True))
    return [f"{rates[0]:,.0f}", *cells, " and ".join(f"{n / len(lines):.1%}" for n in same)]


def ensemble_cost(averaging, precision, folder):
    """A model with itself, so that both say the same and take as many steps."""
    single, lines = import_checkpoint(rig.OPENNMT), rig.lines_of(rig.SOURCE)[:300]
    both = replace(single, partners=(import_checkpoint(rig.OPENNMT).spec,), averaging=averaging)
    for name, imported in (("one", single), ("two", both)):
        export_bundle(imported, folder / name, precision=precision, compare=False)
    pairs = [
        [rig.time_bundle(folder / n, lines, beam=5).rate for n in ("one", "two")] for _ in range(5)
    ]
    return f"{statistics.median(one / two for one, two in pairs):.2f}×"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder for the toolkits' environments")
    peers = parser.parse_args().peers.resolve()
    model = peers / "copy-model" / "model_step_500.pt"
    if not model.exists():
        model.parent.mkdir(parents=True, exist_ok=True)
        peer(
            peers,
            "copy",
            "train",
            model.parent,
            *(rig.MULTI30K / f"train.{x}" for x in ("de", "en")),
        )
    sentences = sorted(rig.lines_of(rig.SOURCE)[:500], key=len)
    with rig.bundles() as export:
        rows = [
            ["Stanza, greedy", *against(peers, "stanza", LEMMATISER, compounds(5000), 1, export)]
        ]
        for name, beam in (("greedy", 1), ("beam 5", 5)):
            rows.append(
                [f"Copying, {name}", *against(peers, "copy", model, sentences, beam, export)]
            )
    print_table(["Lines a second", "Toolkit", "rnnserve fp32", "rnnserve int8", "Same text"], rows)
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            [
                averaging.replace("_", "-"),
                *(ensemble_cost(averaging, p, Path(folder)) for p in PRECISIONS),
            ]
            for averaging in ("logits", "log_probabilities", "probabilities")
        ]
    print_table(["Time of two models, by their mean of", *PRECISIONS], rows)


if __name__ == "__main__":
    main()
