"""`rnnserve` for the manual: a server stops once it listens, and a load test is short."""

import sys

from rnnserve.cli.main import main
from tests.serving.live_server import running_server

if __name__ == "__main__":
    command, *words = sys.argv[1:] or [""]
    if command == "serve":
        with running_server(None, *words, "--host", "127.0.0.1", "--port", 0, "--http-port", 0):
            sys.exit()
    if command == "loadtest" and not words[0].startswith("-"):
        explores = "--rate" not in words and "--concurrency" not in words
        sys.argv += ["--duration", "0.5", *["--max-rate", "20"] * explores]
        sys.argv = [word.replace("=100ms", "=20s") for word in sys.argv]  # no test is timed
    main()
