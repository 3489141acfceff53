"""Installs the toolkits that the benchmarks compare with, and runs `toolkit_peer.py` in them."""

import json
import os
import subprocess
import sys

from tests.benchmarks.offline_rig import Timing

# They pin old releases of torch, so they go in without their requirements.
BASE = (
    "torch==2.13.0 numpy pyyaml tensorboard sacrebleu sentencepiece subword-nmt safetensors six "
    "configargparse pyonmttok ctranslate2 rapidfuzz pyahocorasick fasttext-wheel spacy flask "
    "waitress matplotlib platformdirs importlib_metadata"
)
LAID_OVER = {
    "copy": "OpenNMT-py==2.3.0 torchtext==0.5.0",
    "joeynmt": "joeynmt==2.3.0 sentencepiece==0.2.0 setuptools<80",
    "stanza": "stanza==1.15.1 emoji orjson udtools udapi regex colorama",
}


def install(peers, toolkit):
    """Returns its Python, and the environment for that."""
    base, own = peers / "opennmt", peers / toolkit
    pip, steps = [base / "bin/python", "-m", "pip", "install", "--quiet"], []
    if not (base / "bin/onmt_server").exists():
        steps += [[sys.executable, "-m", "venv", base], [*pip, *BASE.split()]]
        steps.append([*pip, "--no-deps", "OpenNMT-py==3.5.1"])
    if toolkit in LAID_OVER and not own.exists():
        steps.append([*pip, "--no-deps", "--target", own, *LAID_OVER[toolkit].split()])
    for step in steps:
        subprocess.run(step, check=True, stdout=sys.stderr)
    return pip[0], os.environ | {"PYTHONPATH": str(own)}


def run(peers, toolkit, job, *arguments):
    python, environment = install(peers, toolkit)
    command = [python, "-m", "tests.benchmarks.toolkit_peer", job, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{toolkit} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def timing(output):
    result = json.loads(output.splitlines()[-1])
    return Timing(len(result["texts"]) / result["wall_s"], result["texts"])
