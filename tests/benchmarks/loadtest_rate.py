"""How many calls a second one load-test worker sustains, against a server that does nothing."""

import argparse
import sys

import grpc
import uvloop

from rnnserve.loadtest.grpc_target import GrpcTarget
from rnnserve.loadtest.inputs import sample_texts
from rnnserve.loadtest.shapes import Rate, Step
from rnnserve.loadtest.wording import cell
from rnnserve.v1 import translator_pb2 as pb
from tests.benchmarks import server_rig as rig


async def serve(port):
    best = pb.Hypothesis(text="Où est la gare ?", output_tokens=5)
    translation = pb.Translation(hypotheses=[best], queue_seconds=1e-6, compute_seconds=1e-6)
    reply = pb.TranslateResponse(translations=[translation]).SerializeToString()

    async def translate(request, context):
        return reply

    methods = {"Translate": grpc.unary_unary_rpc_method_handler(translate)}
    handler = grpc.method_handlers_generic_handler("rnnserve.v1.Translator", methods)
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[1000, 2000, 3000])
    parser.add_argument("--seconds", type=float, default=5, help="at each rate")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        uvloop.run(serve(args.serve))
        return

    port, rows = rig.free_port(), []
    server = [sys.executable, "-m", __spec__.name, "--serve", str(port)]
    with rig.on_core(rig.SERVER_CORE), rig.listening(server, port):
        for rate in args.rates:
            step = Step(Rate(rate), args.seconds, warmup=0.5)
            run = rig.load(GrpcTarget(f"127.0.0.1:{port}"), sample_texts(), step)
            rows.append(
                [
                    f"{rate:,.0f}",
                    f"{run.throughput_per_s:,.0f}",
                    cell(run.send_lag_ms, "p99"),
                    cell(run.all_calls_ms, "p50"),
                    cell(run.all_calls_ms, "p99"),
                    f"{run.client_busy:.0%}",
                    "no" if run.saturated or run.client_limited else "yes",
                ]
            )
    header = ["calls/s", "ok/s", "send lag p99 ms", "p50 ms", "p99 ms", "worker busy", "sustained"]
    rig.print_table(header, rows)


if __name__ == "__main__":
    main()
