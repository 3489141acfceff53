"""OpenNMT-py's own REST server, and the load tester's way of calling it."""

import json
import os
import tempfile
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from rnnserve.api.errors import UnavailableError
from rnnserve.loadtest.calls import OK, Content, Reply
from tests.benchmarks import server_rig as rig
from tests.benchmarks import workload


@dataclass(frozen=True)
class RestTarget:
    url: str

    @asynccontextmanager
    async def connect(self, probe):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30)) as session:

            async def call(request):
                items = [{"id": 0, "src": text} for text in request]
                try:
                    async with session.post(self.url, json=items) as response:
                        body = await response.json()
                except (aiohttp.ClientError, TimeoutError) as error:
                    return Reply("UNAVAILABLE", repr(error))
                if isinstance(body, dict):
                    return Reply("INTERNAL", str(body))
                return Reply(content=Content(tuple(item["tgt"] for item in body[0])))

            if (first := await call(probe)).status != OK:
                raise UnavailableError(f"{self.url} does not translate: {first.message}")
            yield call


@contextmanager
def opennmt_server(peers, checkpoint, beam):
    """Gives its target. It has one torch thread on the server's core, as rnnserve has."""
    model = {
        "id": 0,
        "model": next(checkpoint.glob("*.pt")).name,
        "load": True,
        "opt": {
            "gpu": -1,
            "beam_size": beam,
            "max_length": workload.MAX_LENGTH,
            "max_length_ratio": 0,
        },
        "tokenizer": {"type": "sentencepiece", "model": next(checkpoint.glob("*.model")).name},
    }
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    port = rig.free_port()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "models.json")
        config.write_text(json.dumps({"models_root": str(checkpoint.resolve()), "models": [model]}))
        command = [peers / "opennmt/bin/onmt_server", "--ip", "127.0.0.1", "--port", str(port)]
        with (
            rig.on_core(rig.SERVER_CORE),
            rig.listening([*command, "--model_config", config], port, env=environment),
        ):
            yield RestTarget(f"http://127.0.0.1:{port}/translator/translate")
