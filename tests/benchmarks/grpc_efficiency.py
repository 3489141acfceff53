"""Sentences per server CPU-second through gRPC, one a call, against the offline translator."""

import time
from statistics import median

import psutil

from rnnserve import Translator
from rnnserve.loadtest.inputs import read_texts
from rnnserve.loadtest.shapes import Step
from tests.benchmarks import server_rig as rig


def offline(translator, texts, beam):
    before = time.process_time()
    translator.translate(texts, beam=beam, max_length=rig.MAX_LENGTH)
    return len(texts) / (time.process_time() - before)


def served(server, texts, args):
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    step = Step(rig.FULL, args.seconds)
    run = rig.load(rig.grpc_target(server.address, args.beam), texts, step)
    assert not run.errors, run.error_messages
    return run.ok / (sum(process.cpu_times()[:2]) - before)


def main():
    parser = rig.model_arguments(__doc__, seconds=4)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    texts, rows = read_texts(args.source), []
    for precision in ("fp32", "int8"):
        with (
            rig.exported(args.checkpoint, precision) as bundle,
            rig.pinned_server(bundle) as server,
            Translator(bundle, threads=1) as translator,
        ):
            offline(translator, texts[:64], args.beam)
            rounds = [
                (offline(translator, texts, args.beam), served(server, texts, args))
                for _ in range(args.rounds)
            ]
        alone, through_grpc = map(median, zip(*rounds, strict=True))
        rows.append(
            [precision, f"{alone:,.0f}", f"{through_grpc:,.0f}", f"{through_grpc / alone:.0%}"]
        )
    rig.print_table(
        [f"sentences per CPU-second, beam {args.beam}", "offline", "gRPC", "share"], rows
    )


if __name__ == "__main__":
    main()
