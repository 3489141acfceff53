"""Runs benchmarks, and puts what each prints between its markers in docs/performance.md."""

import argparse
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from rnnserve.compiled import _kernels

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "performance.md"


def describe_machine():
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        cpu += f" (family {fields['cpu family']}, model {fields['model']})"
    return (
        f"Measured on {os.cpu_count()} cores of an {cpu} with the `{_kernels.instruction_set()}` "
        f"kernels, {platform.system()} and Python {platform.python_version()}."
    )


def replace_section(name, text):
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(start)
    PAGE.write_text(f"{before}{start}{text.strip()}\n{rest[rest.index(end) :]}", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="for the toolkits' environments")
    parser.add_argument("names", nargs="*", help="the benchmarks to run [default: all]")
    args = parser.parse_args()
    benchmarks = {
        "peers": [args.peers, "--chart", DOCS / "peers.svg"],
        "attention_kernel": [],
        "ablation": [],
        "quality": [],
        "wider_models": [args.peers],
        "full_size": [],
        "scaling": [],
        "grpc_efficiency": [],
        "batching_curve": ["--chart", DOCS / "batching.svg"],
        "rate_at_objective": [args.peers],
        "rate_at_objective greedy": [args.peers, "--beam", "1"],
        "overload": [],
        "costly_requests": [],
        "loadtest_rate": [],
        "map_search": [],
        "onnx_door": [],
        "torch_layer": [],
    }
    if unknown := set(args.names) - set(benchmarks):
        parser.error(f"no benchmark {unknown.pop()}; choose from {', '.join(benchmarks)}")
    replace_section("machine", describe_machine())
    for name in args.names or benchmarks:
        print(f"\n{name}", flush=True)
        command = [sys.executable, "-m", f"tests.benchmarks.{name.split()[0]}", *benchmarks[name]]
        output = subprocess.check_output(
            command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        print(output, flush=True)
        replace_section(name, output)


if __name__ == "__main__":
    main()
