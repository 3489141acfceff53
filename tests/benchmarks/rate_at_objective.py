"""The highest rate that meets a latency objective, beside OpenNMT-py's own REST server."""

from pathlib import Path

from rnnserve.loadtest.inputs import read_texts
from rnnserve.loadtest.objectives import parse_objectives
from rnnserve.loadtest.plan import Exploration
from rnnserve.loadtest.shapes import Rate, Step
from rnnserve.loadtest.wording import cell
from tests.benchmarks import server_rig as rig
from tests.benchmarks import toolkits
from tests.benchmarks.opennmt_rest import opennmt_server


def main():
    parser = rig.model_arguments(__doc__, seconds=6)
    parser.add_argument("peers", type=Path, help="holds OpenNMT-py's environment, as 'opennmt'")
    parser.add_argument("--slo", default="p99=100ms")
    args = parser.parse_args()
    texts, objectives = read_texts(args.source), parse_objectives(args.slo)

    def search(target, seconds):
        step, goal = Step(Rate(1), seconds, warmup=0.3), Exploration(sweep=False)
        return rig.load(target, texts, step, exploration=goal, objectives=objectives)

    toolkits.install(args.peers.resolve(), "opennmt")
    with opennmt_server(args.peers, args.checkpoint, args.beam) as target:
        peer = search(target, 2 * args.seconds)  # at its rates, samples come slowly
    reports = {"OpenNMT-py REST server": peer}
    for precision in ("fp32", "int8"):
        with (
            rig.exported(args.checkpoint, precision) as bundle,
            rig.pinned_server(bundle) as server,
        ):
            target = rig.grpc_target(server.address, args.beam)
            reports[f"rnnserve {precision}"] = search(target, args.seconds)

    rows = []
    for name, report in reports.items():
        rate = report.answer.rate
        rows.append(
            [
                name,
                f"{rate:,g}" if rate else f"missed even at {report.rate:.2g}",
                *(cell(report.all_calls_ms, percentile) for percentile in ("p50", "p99")),
                f"{report.sent:,}",
                report.answer.limited_by,
            ]
        )
    title = f"beam {args.beam}, one core"
    header = [title, f"calls/s at {args.slo}", "p50 ms", "p99 ms", "calls", "limited by"]
    rig.print_table(header, rows)


if __name__ == "__main__":
    main()
