"""A one-sentence call and a health check, beside the costliest requests that the defaults take."""

import threading
import time
from contextlib import contextmanager, suppress

import grpc

from rnnserve import Client
from rnnserve.loadtest.inputs import read_texts
from rnnserve.v1 import translator_pb2 as pb
from tests.benchmarks import server_rig as rig
from tests.serving.live_server import opener, running_server

LONG = "a " * 1000
ENDLESS = {"beam": 32, "min_length": 4096}


def requests(texts):
    """Texts, options, and how many callers send them."""
    weights = {"beam": 32, "n_best": 24, "attention": True, "min_length": 400, "max_length": 400}
    links = {**weights, "n_best": 32, "attention": False, "alignments": True}
    penalties = {"coverage_penalty": 1, "repetition_penalty": 2, "no_repeat_ngram": 4}
    return {
        "nothing": ([], {}, 0),
        "1,024 sentences, beam 32, 4,096 tokens out": ((texts * 2)[:1024], ENDLESS, 1),
        "500 sources of 1,000 tokens": ([LONG] * 500, {}, 1),
        "20 of them, beam 32, 4,096 out, alignments, all penalties": (
            [LONG] * 20,
            {**ENDLESS, **penalties, "alignments": True},
            1,
        ),
        "32 best of one, with alignments": ([LONG], links, 1),
        "24 best of one, with 9.6 million weights": ([LONG], weights, 1),
        "8 callers, each 64 sources of 1,000 tokens": ([LONG] * 64, {}, 8),
    }


@contextmanager
def sent_again_and_again(address, texts, options, callers):
    """Replies stay unparsed, so that this process is free to take the times."""
    request = pb.TranslateRequest(texts=texts, options=options).SerializeToString()
    failures = []

    def send():
        with suppress(ValueError):  # the channel has closed
            try:
                while True:
                    call(request)
            except grpc.RpcError as error:
                failures.append(error)

    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        call = channel.unary_unary("/rnnserve.v1.Translator/Translate")
        senders = [threading.Thread(target=send) for _ in range(callers)]
        for sender in senders:
            sender.start()
        yield
        assert not failures, failures[0]
    for sender in senders:
        sender.join()


def times_of(action, seconds):
    times, end = [], time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        action(len(times))
        times.append(time.monotonic() - start)
        time.sleep(0.01)
    return sorted(times)


def measure(bundle, texts, request, seconds):
    def check(_):
        opener().open(f"http://{server.http_address}/livez").close()

    with (
        running_server(bundle) as server,
        Client(server.address, retries=0) as client,
        rig.memory_of(server) as memory,
        sent_again_and_again(server.address, *request),
    ):
        checks = []
        checker = threading.Thread(target=lambda: checks.extend(times_of(check, seconds)))
        checker.start()
        calls = times_of(lambda index: client.translate([texts[index % len(texts)]]), seconds)
        checker.join()
    middle, slowest = calls[len(calls) // 2], calls[-1]
    return (
        f"{middle * 1e3:.0f} / {slowest * 1e3:.0f}",
        f"{checks[-1] * 1e3:.0f}",
        f"{max(memory):.0f}",
    )


def main():
    args = rig.model_arguments(__doc__, seconds=20).parse_args()
    texts = list(read_texts(args.source))
    with rig.exported(args.checkpoint, "fp32") as bundle:
        rows = [
            [name, *measure(bundle, texts, request, args.seconds)]
            for name, request in requests(texts).items()
        ]
    header = ["Beside", "One sentence, median / slowest ms", "Slowest health, ms", "Peak MB"]
    rig.print_table(header, rows)


if __name__ == "__main__":
    main()
