"""Generate the gRPC stubs from protos/, or with --check, fail if the committed ones differ.

Stubs refuse a runtime older than their generator, so the generator is the oldest release that
pyproject.toml allows. It needs an old protobuf, and so gets an environment of its own.
"""

import argparse
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

GENERATOR = "grpcio-tools==1.66.2"

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
STUBS = ROOT / "serving"
ENVIRONMENT = ROOT / "build" / "stubs"


def generator_python() -> Path:
    python, installed = ENVIRONMENT / "bin" / "python", ENVIRONMENT / GENERATOR
    if not installed.exists():
        venv.create(ENVIRONMENT, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", GENERATOR], check=True)
        installed.touch()
    return python


def generate() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        protoc = [str(generator_python()), "-m", "grpc_tools.protoc", f"--proto_path={PROTOS}"]
        subprocess.run([*protoc, *outputs, *map(str, PROTOS.rglob("*.proto"))], check=True)
        return {
            STUBS / path.relative_to(folder): path.read_bytes()
            for path in Path(folder).rglob("*_pb2*")
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a difference")
    check = parser.parse_args().check
    if sys.version_info >= (3, 14):
        print(f"Skipped the stubs: {GENERATOR} has no wheel past Python 3.13.", file=sys.stderr)
        sys.exit(0 if check else 1)
    for path, content in generate().items():
        if not check:
            path.write_bytes(content)
        elif not path.exists() or path.read_bytes() != content:
            sys.exit(f"{path.relative_to(ROOT)} is out of date. Run scripts/generate_stubs.py.")


if __name__ == "__main__":
    main()
