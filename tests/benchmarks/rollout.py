"""Two replicas behind Traefik go through a rolling restart, a model swap and a kill, under load.

It uses deploy/traefik.yaml. Only the kill gets a client that retries. Any failed or wrong call
gives a non-zero exit status.
"""

import argparse
import asyncio
import os
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack

from rnnserve import AsyncClient, Translator
from rnnserve.api.errors import RnnserveError
from rnnserve.loadtest.inputs import sample_texts
from tests.benchmarks import server_rig as rig
from tests.serving.live_server import running_server

CALLERS = 12
SETTLE = 3  # seconds for the proxy's health check to notice a change; also the drain delay


class Fleet:
    def __init__(self, bundle, stack):
        self._bundle, self._stack = bundle, stack
        self.replicas = [self._start(0), self._start(0)]

    def _start(self, port):
        flags = ("--port", port, "--drain-delay", SETTLE)
        return self._stack.enter_context(running_server(self._bundle, *flags))

    def restart_each(self):
        for index, replica in enumerate(self.replicas):
            assert replica.metric("rnnserve_texts_total") > 0, "a replica got no call"
            replica.process.terminate()
            assert replica.exit_status() == 0, replica.log
            self.replicas[index] = self._start(replica.address.rpartition(":")[2])
            time.sleep(SETTLE)

    def swap_model(self):
        rig.export("demo", self._bundle, "int8")
        for replica in self.replicas:
            replica.wait_for("model_swapped")

    def kill_one(self):
        assert self.replicas[0].metric("rnnserve_texts_total") > 0, "a replica got no call"
        self.replicas[0].process.kill()


async def under_load(event, client, right):
    """Counts the outcomes of calls from before the event until the proxy has settled."""
    outcomes, done = Counter(), asyncio.Event()

    async def call(number):
        texts = list(right)
        while not done.is_set():
            text = texts[(number := number + CALLERS) % len(texts)]
            try:
                if number % 5:
                    answer = (await client.translate([text]))[0].text
                else:
                    answer = "".join([piece async for piece in client.stream(text)])
                outcomes["right" if answer in right[text] else "wrong"] += 1
            except RnnserveError as error:
                outcomes["failed"] += 1
                print(error, file=sys.stderr)

    async with client, asyncio.TaskGroup() as group:
        for number in range(CALLERS):
            group.create_task(call(number))
        await asyncio.sleep(SETTLE)
        await asyncio.to_thread(event)
        await asyncio.sleep(SETTLE)
        done.set()
    return outcomes


def right_answers(*bundles):
    texts, answers = sample_texts(), []
    for bundle in bundles:
        with Translator(bundle, threads=1) as translator:
            answers.append([translation.text for translation in translator.translate(texts)])
    return dict(zip(texts, zip(*answers, strict=True), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traefik", default="traefik", help="the program")
    if not (traefik := shutil.which(parser.parse_args().traefik)):
        parser.error("needs Traefik, which conda-forge has. Put it on PATH or give --traefik.")
    port, results = rig.free_port(), {}
    proxy = [
        traefik,
        f"--entrypoints.grpc.address=127.0.0.1:{port}",
        f"--providers.file.filename={rig.ROOT / 'deploy/traefik.yaml'}",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]
    with ExitStack() as stack:
        bundle = stack.enter_context(rig.exported("demo", "fp32"))
        right = right_answers(bundle, stack.enter_context(rig.exported("demo", "int8")))
        fleet = Fleet(bundle, stack)
        replicas = ",".join(replica.address for replica in fleet.replicas)
        stack.enter_context(rig.listening(proxy, port, env=os.environ | {"REPLICAS": replicas}))
        time.sleep(SETTLE)
        for name, event, settings in (
            ("rolling restart, no retries", fleet.restart_each, {"retries": 0}),
            ("model swap, no retries", fleet.swap_model, {"retries": 0}),
            ("kill -9 of one replica, default retries", fleet.kill_one, {}),
        ):
            client = AsyncClient(f"127.0.0.1:{port}", timeout=30, **settings)
            results[name] = asyncio.run(under_load(event, client, right))
    kinds = ("right", "wrong", "failed")
    rows = [[name, *(f"{counts[kind]:,}" for kind in kinds)] for name, counts in results.items()]
    rig.print_table(["event", *kinds], rows)
    sys.exit(any(set(counts) != {"right"} for counts in results.values()))


if __name__ == "__main__":
    main()
