"""Exports the demo model, serves it, translates, load-tests and stops. `make demo` runs this."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RNNSERVE = [sys.executable, "-m", "rnnserve"]
SENTENCES = [
    "Where is the train station?",
    "I would like a cup of coffee.",
    "My sister lives near the sea.",
    "I think that you are right.",
    "We are very happy to see you again.",
]


def announce(*arguments: str) -> list[str]:
    print(f"\n$ rnnserve {shlex.join(arguments)}", flush=True)
    return [*RNNSERVE, *arguments]


@contextmanager
def serving(bundle: str) -> Iterator[str]:
    """Gives the address of a server, and stops it however the block ends."""
    command = announce("serve", bundle, "--host", "127.0.0.1", "--port", "0", "--threads", "1")
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            assert server.stderr
            for line in server.stderr:
                if not line.startswith("{"):
                    print(line, end="", file=sys.stderr)
                elif (event := json.loads(line))["event"] == "listening":
                    break
            else:
                raise subprocess.CalledProcessError(server.wait() or 1, command)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            print(f"listening on {event['address']}")
            yield event["address"]
        finally:
            server.terminate()
            try:
                server.wait(10)
            except subprocess.TimeoutExpired:
                server.kill()


def demonstrate(bundle: str) -> None:
    subprocess.run(announce("export", "demo", "-o", bundle), check=True)
    with serving(bundle) as address:
        command, sources = announce("translate", "--server", address), "\n".join(SENTENCES)
        output = subprocess.check_output(command, input=sources, encoding="utf-8")
        for source, translation in zip(SENTENCES, output.splitlines(), strict=True):
            print(f"{source:<38}{translation}")
        load = ("--rate", "100", "--duration", "10", "--verify")
        subprocess.run(announce("loadtest", address, *load), check=True)
    command = shlex.quote(os.path.relpath(Path(sys.executable).with_name("rnnserve")))
    print(
        "\nThe server has stopped. To try the model in a browser, at http://127.0.0.1:5000, run:"
        f"\n\n  {command} serve --http-port 5000"
    )


def main() -> int:
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="rnnserve-") as folder:
            demonstrate(f"{folder}/demo")
    except subprocess.CalledProcessError as error:  # the command has said why
        return error.returncode
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
