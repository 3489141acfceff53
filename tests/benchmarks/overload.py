"""A server at three times its capacity: its goodput, how fast it refuses, and its memory."""

from rnnserve.loadtest.inputs import read_texts
from rnnserve.loadtest.shapes import Rate, Step
from rnnserve.loadtest.wording import cell
from tests.benchmarks import server_rig as rig
from tests.serving.live_server import running_server

OVERLOAD = 3


def measure(server, texts, args, timeout):
    def peak_rate():
        return rig.peak_rate(
            rig.grpc_target(server.address, args.beam), texts, min(8, args.seconds)
        )

    before = peak_rate()
    target = rig.grpc_target(server.address, args.beam, timeout)
    with rig.memory_of(server) as memory:
        run = rig.load(target, texts, Step(Rate(round(OVERLOAD * before)), args.seconds))
    peak = (before + peak_rate()) / 2  # the machine's speed drifts
    quarters = (memory[(len(memory) - 1) * quarter // 4] for quarter in range(1, 5))
    return {
        "Peak goodput, calls/s": f"{peak:,.0f}",
        "Offered, calls/s": f"{run.offered_per_s:,.0f}",
        "Goodput, calls/s": f"{run.goodput_per_s:,.0f} ({run.goodput_per_s / peak:.0%})",
        "Refused": f"{run.errors_by_status.get('RESOURCE_EXHAUSTED', 0):,}",
        "Failed otherwise": f"{run.errors - run.errors_by_status.get('RESOURCE_EXHAUSTED', 0):,}",
        "Time to an answer, p99 ms": cell(run.latency_ms, "p99"),
        "Time to a failure, p50 / p99 ms": " / ".join(
            cell(run.failed_ms, p) for p in ("p50", "p99")
        ),
        "Memory after each quarter, MB": " / ".join(f"{size:.0f}" for size in quarters),
    }


def main():
    parser = rig.model_arguments(__doc__, seconds=60)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--timeout", type=float, default=1, help="the deadline of each call")
    args = parser.parse_args()
    texts, columns = read_texts(args.source), []
    with rig.exported(args.checkpoint, args.precision) as bundle:
        for start in (rig.pinned_server, running_server):
            for timeout in (args.timeout, None):
                with start(bundle) as server:
                    columns.append(measure(server, texts, args, timeout))
    rig.print_table(
        [
            f"{args.precision}, one engine thread",
            "Server on one core, deadline",
            "The same, none",
            "Both cores, with the client, deadline",
            "The same, none",
        ],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
    )


if __name__ == "__main__":
    main()
