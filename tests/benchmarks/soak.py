"""Mixed lengths, options, cancellations and reloads for ten minutes, with every reply checked.

A reply must equal, scores and all, what one of the two model versions gives for it alone. A wrong
reply, an unexpected failure, a held slot or growing memory gives a non-zero exit status.
"""

import argparse
import asyncio
import itertools
import random
import shutil
import sys
import time
from collections import Counter
from statistics import median
from typing import NamedTuple

from rnnserve import AsyncClient, Options, Translator
from rnnserve.api.errors import DeadlineError, OverloadedError, RnnserveError
from rnnserve.loadtest.inputs import sample_texts
from rnnserve.loadtest.shapes import Rate
from tests.benchmarks import server_rig as rig
from tests.serving.live_server import running_server

CASES = 500
LEVEL = 1.05  # the most that memory may grow from the second fifth of the run to the last
OPTIONS = (
    {},
    {"beam": 1},
    {"beam": 8, "n_best": 3},
    {"beam": 3, "length_penalty": 0.6, "coverage_penalty": 0.2},
    {"beam": 2, "repetition_penalty": 1.3, "no_repeat_ngram": 2},
    {"temperature": 0.8, "top_k": 10, "seed": 7, "n_best": 2},
    {"min_length": 6, "max_length": 9},
    {"prefix": "Je"},
    {"alignments": True, "attention": True, "replace_unknown": True},
    {"document": True},
)


class Case(NamedTuple):
    method: str
    texts: list
    options: Options


def random_case(draw):
    def text():
        sentences = draw.choices(sample_texts(), k=draw.choice([0, 1, 1, 1, 1, 1, 2, 3, 10]))
        return " ".join(sentences) + draw.choice(["", "", "", " 🙂"])

    texts = [text() for _ in range(draw.choice([1, 1, 1, 1, 2, 8]))]
    method = draw.choice(["translate"] * 7 + ["stream"] * 2 + ["score"])
    return Case(method, texts, Options(**draw.choice(OPTIONS)))


def alone(translator, case):
    if case.method == "score":
        return [translator.score([text], [text])[0] for text in case.texts]
    if case.method == "stream":
        return translator.translate(case.texts[:1], case.options)[0].text
    return [translator.translate([text], case.options)[0].hypotheses for text in case.texts]


async def served(client, case, timeout):
    if case.method == "score":
        return await client.score(case.texts, case.texts, timeout=timeout)
    if case.method == "stream":
        pieces = client.stream(case.texts[0], case.options, timeout=timeout)
        return "".join([piece async for piece in pieces])
    translations = await client.translate(case.texts, case.options, timeout=timeout)
    return [translation.hypotheses for translation in translations]


async def outcome(client, case, right, draw):
    fate, soon = draw.random(), draw.uniform(0.001, 0.02)
    hurried = fate < 0.05
    try:
        async with asyncio.timeout(soon if fate > 0.9 else None) as cancel:
            reply = await served(client, case, soon if hurried else 60)
    except (RnnserveError, TimeoutError) as error:
        if cancel.expired():
            return "cancelled"
        if hurried and isinstance(error, DeadlineError | OverloadedError):
            return "expired"
        print(f"failed: {case}: {error}", file=sys.stderr)
        return "failed"
    if reply not in right:
        print(f"wrong: {case}: {reply}", file=sys.stderr)
    return "right" if reply in right else "wrong"


async def soak(address, cases, swap, args):
    outcomes, draw, start = Counter(), random.Random(1), time.monotonic()

    async def call(case, right):
        outcomes.update([await outcome(client, case, right, draw)])

    swaps = 0
    async with AsyncClient(address, retries=0) as client, asyncio.TaskGroup() as group:
        for due in Rate(args.rate).arrivals(0, args.seconds):
            await asyncio.sleep(start + due - time.monotonic())
            group.create_task(call(*draw.choice(cases)))
            if due > (swaps + 1) * args.reload_every:
                swaps += 1
                swap()
    return outcomes


def point(link, bundle):
    link.with_name("next").symlink_to(bundle)
    link.with_name("next").replace(link)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=20, help="calls a second")
    parser.add_argument("--reload-every", type=float, default=10, help="seconds")
    args = parser.parse_args()
    draw = random.Random(0)
    with rig.exported("demo", "fp32") as fp32, rig.exported("demo", "int8") as int8:
        with Translator(fp32, threads=1) as first, Translator(int8, threads=1) as second:
            drawn = (random_case(draw) for _ in range(CASES))
            cases = [(case, (alone(first, case), alone(second, case))) for case in drawn]
        damaged = shutil.copytree(fp32, fp32.with_name("damaged"))
        (damaged / "encoder.onnx").write_bytes(b"")
        versions, link = itertools.cycle([int8, damaged, fp32]), fp32.with_name("current")
        point(link, fp32)
        with running_server(link) as server, rig.memory_of(server) as memory:
            outcomes = asyncio.run(
                soak(server.address, cases, lambda: point(link, next(versions)), args)
            )
            time.sleep(1)
            held = server.metric("rnnserve_slots_in_use")
            reloads = [len(server.events(name)) for name in ("model_swapped", "model_rejected")]

    size = len(memory) // 5
    fifths = [median(memory[part * size : (part + 1) * size]) for part in range(5)]
    kinds = ("right", "wrong", "failed", "cancelled", "expired")
    rows = [
        *([f"{kind} calls", f"{outcomes[kind]:,}"] for kind in kinds),
        ["versions swapped in / rejected", " / ".join(map(str, reloads))],
        ["slots in use afterwards", f"{held:.0f}"],
        ["median memory in each fifth, MB", " / ".join(f"{value:.0f}" for value in fifths)],
    ]
    rig.print_table([f"{args.seconds:g} s at {args.rate:g} calls/s", ""], rows)
    sys.exit(bool(outcomes["wrong"] or outcomes["failed"] or held or fifths[4] > LEVEL * fifths[1]))


if __name__ == "__main__":
    main()
