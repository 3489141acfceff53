"""Exports the embedded model for `rnnserve.bundle.cache`, which keeps it in the user's cache."""

import hashlib
from collections.abc import Iterable
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from rnnserve.api.errors import CheckpointError

DEMO_LANGUAGES = {"source": "en", "target": "fr"}

# Every use of the demo asks for its key, so the exporter is imported only to export.
_EXPORTER = Path(__file__).parent


def demo_checkpoint() -> Path:
    return Path(str(files("rnnserve_models") / "demo" / "model.safetensors"))


def demo_key() -> str:
    if not demo_checkpoint().is_file():
        raise CheckpointError(f"{demo_checkpoint()} is missing. Install rnnserve again.")
    return export_key([demo_checkpoint()])


def export_key(paths: Iterable[Path], settings: str = "") -> str:
    """Changes with what is exported, and with the exporter even between releases."""
    digest = hashlib.sha256(settings.encode(errors="replace"))
    for path in (*paths, *sorted(_EXPORTER.rglob("*.py"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{version('rnnserve')}-{digest.hexdigest()[:16]}"


def export_demo(destination: Path) -> None:
    from rnnserve_export.importers.detection import import_checkpoint
    from rnnserve_export.pipeline import export_bundle

    export_bundle(import_checkpoint(demo_checkpoint()), destination, compare=False)
