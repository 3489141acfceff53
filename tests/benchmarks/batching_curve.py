"""The latency-throughput curve of continuous against static batching."""

from pathlib import Path

from rnnserve.loadtest.charts import latency_against_throughput
from rnnserve.loadtest.inputs import read_texts
from rnnserve.loadtest.shapes import Rate, Step
from rnnserve.loadtest.wording import cell
from tests.benchmarks import server_rig as rig

SHARES_OF_CAPACITY = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 1.0)


def main():
    parser = rig.model_arguments(__doc__, seconds=5)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--chart", type=Path, help="save the curves as SVG")
    args = parser.parse_args()
    texts = read_texts(args.source)
    with (
        rig.exported(args.checkpoint, args.precision) as bundle,
        rig.pinned_server(bundle) as continuous,
        rig.pinned_server(bundle, module="tests.benchmarks.static_batching_server") as static,
    ):
        targets = {
            "continuous": rig.grpc_target(continuous.address, args.beam),
            "static": rig.grpc_target(static.address, args.beam),
        }
        capacity = rig.peak_rate(targets["continuous"], texts, min(3, args.seconds))
        curves = {name: [] for name in targets}
        for share in SHARES_OF_CAPACITY:
            step = Step(Rate(round(share * capacity)), args.seconds, warmup=0.3)
            for name, target in targets.items():
                curves[name].append(rig.load(target, texts, step, label=name))

    figures = [(name, percentile) for name in curves for percentile in ("p50", "p99")]
    rows = [
        [f"{run.rate:,g}", *(cell(curves[name][index].all_calls_ms, p) for name, p in figures)]
        for index, run in enumerate(curves["continuous"])
    ]
    rig.print_table(["calls/s", *(f"{name} {p} ms" for name, p in figures)], rows)
    if args.chart:
        for runs in curves.values():
            runs[0].steps = list(runs)
        chart = latency_against_throughput([runs[0] for runs in curves.values()])
        args.chart.write_text(chart, "utf-8")


if __name__ == "__main__":
    main()
