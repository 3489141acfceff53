"""Exports the embedded model for `rnnserve.bundle.demo`, which keeps it in the user's cache."""

import hashlib
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from rnnserve.api.errors import CheckpointError

# Every use of the demo asks for its key, so the exporter is imported only to export.
_EXPORTER = Path(__file__).parent


def demo_checkpoint() -> Path:
    return Path(str(files("rnnserve_models") / "demo" / "model.safetensors"))


def demo_key() -> str:
    """Changes with the checkpoint, and with the exporter even between releases."""
    if not demo_checkpoint().is_file():
        raise CheckpointError(f"{demo_checkpoint()} is missing. Install rnnserve again.")
    code = [_EXPORTER / "pipeline.py", _EXPORTER / "importers" / "own.py"]
    digest = hashlib.sha256()
    for path in (demo_checkpoint(), *code, *sorted(_EXPORTER.glob("graphs/*.py"))):
        if path.is_file():
            digest.update(path.read_bytes())
    return f"{version('rnnserve')}-{digest.hexdigest()[:16]}"


def export_demo(destination: Path) -> None:
    from rnnserve_export.importers.detection import import_checkpoint
    from rnnserve_export.pipeline import export_bundle

    export_bundle(import_checkpoint(demo_checkpoint()), destination, compare=False)
