"""rnnserve against a toolkit on that toolkit's own model, taking turns on one thread."""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from tests.benchmarks import offline_rig as rig
from tests.benchmarks import toolkits, workload
from tests.benchmarks.server_rig import print_table

PRECISIONS = ("fp32", "int8")
MODES = {
    "batch, greedy": (1, False),
    "batch, beam 5": (5, False),
    "one at a time, greedy": (1, True),
    "one at a time, beam 5": (5, True),
}
LINES, LINES_ALONE, ROUNDS = 1000, 200, 3


def prepare_marian(peers):
    python, model = peers / "marian/bin/python", peers / "marian-model"
    command, steps = [python, Path(__file__).with_name("marian_peer.py"), model], []
    if not python.exists():
        steps.append([sys.executable, "-m", "venv", peers / "marian"])
        steps.append([python, "-m", "pip", "install", "--quiet", "pymarian==1.12.42"])
    if not (model / "model.npz").exists():
        steps.append(
            [*command, "--train", *(workload.MULTI30K / f"train.{x}" for x in ("de", "en"))]
        )
    for step in steps:
        subprocess.run(step, check=True, stdout=sys.stderr)
    return model, lambda *flags: subprocess.check_output([*command, *map(str, flags)], text=True)


def compare(time_peer, bundles, lines, **options):
    """A row's cells: median rates, the medians of each round's ratios, and the text's agreement."""
    rounds = [
        [
            toolkits.timing(time_peer()),
            *(rig.time_bundle(each, lines, **options) for each in bundles),
        ]
        for _ in range(ROUNDS)
    ]
    cells, theirs = [f"{median(each[0].rate for each in rounds):,.0f}"], rounds[0][0].texts
    for index in range(1, 1 + len(bundles)):
        ratio = median(each[index].rate / each[0].rate for each in rounds)
        cells.append(f"{median(each[index].rate for each in rounds):,.0f} ({ratio:.1f}×)")
    return [*cells, f"{sum(map(str.__eq__, theirs, rounds[0][1].texts))}/{len(lines)}"]


def header(title):
    return [title, "Toolkit", "rnnserve fp32", "rnnserve int8", "Same text in fp32"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", choices=["OpenNMT-py", "JoeyNMT", "Marian"])
    parser.add_argument("peers", type=Path, help="the folder for the toolkits' environments")
    args = parser.parse_args()
    toolkit, peers, rows = args.toolkit.lower().removesuffix("-py"), args.peers.resolve(), []
    if toolkit == "marian":
        model, run = prepare_marian(peers)
    else:
        joeynmt = workload.USUAL_CHECKPOINT.with_name("joeynmt-gru-bahdanau")
        model = joeynmt if toolkit == "joeynmt" else workload.CHECKPOINT
        run = partial(toolkits.run, peers, toolkit, toolkit, model)
    with rig.bundles() as export:
        bundles = [export(model, precision) for precision in PRECISIONS]
        for mode, (beam, alone) in MODES.items():
            lines = rig.lines_of(workload.SOURCE)[: LINES_ALONE if alone else LINES]
            flags = "--beam", beam, "--batch", 1 if alone else 32, "--lines", len(lines)
            time_peer = partial(run, workload.SOURCE, *flags)
            rows.append([mode, *compare(time_peer, bundles, lines, beam=beam, alone=alone)])
    print_table(header(args.toolkit), rows)


if __name__ == "__main__":
    main()
