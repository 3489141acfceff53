"""From a path to an `Imported`: picks the file, finds its importer and checks the result."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from rnnserve.api.errors import CheckpointError
from rnnserve.bundle.manifest import MANIFEST, STEP
from rnnserve_export.imported import Imported
from rnnserve_export.importers.base import Importer, Overrides
from rnnserve_export.importers.pytorch.map_file import is_map
from rnnserve_export.importers.sides import check_codes_are_whole, check_vocabulary_size
from rnnserve_export.readers.checkpoint import CheckpointFile, read_checkpoint_file
from rnnserve_models.validation import SpecError, validate_spec

# The first that recognises a checkpoint gets it. `pytorch` takes any table of tensors.
IMPORTERS = ("rnnserve_train", "opennmt", "eole", "joeynmt", "marian", "pytorch")

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".bin", ".tar")
# What toolkits save beside their checkpoints, with the same endings.
_NOT_A_MODEL = re.compile(
    r"(^|\.)(optimizer|optimiser|scheduler|training_args|gradinfo|orig|vocab|transforms"
    r"|(enc|dec)_embeddings|(train|valid)(\.\d+)?)\.\w+$"
)
_SHARD = re.compile(r"(.*?)(?:\.(\d\d))?\.safetensors")
_BEST = re.compile(r"(^|[._-])best([._-]|$)")


def import_checkpoint(path: Path, overrides: Overrides | None = None) -> Imported:
    """`path` is a checkpoint, or the folder that a toolkit left."""
    return import_file(read_checkpoint_file(find_checkpoint(path)), overrides or Overrides())


def import_file(checkpoint: CheckpointFile, overrides: Overrides) -> Imported:
    mapped = overrides.config is not None and is_map(overrides.config)
    importers = _importers(("pytorch",) if mapped else IMPORTERS)
    importer = next((each for each in importers if each.recognise(checkpoint)), None)
    if importer is None:
        raise CheckpointError(
            f"{checkpoint.path} holds no model weights. "
            "See docs/importing.md for the checkpoints that rnnserve reads."
        )
    imported = importer.load(checkpoint, overrides)
    try:
        validate_spec(imported.spec)
    except SpecError as error:
        raise CheckpointError(f"{checkpoint.path} is not a usable model: {error}.") from None
    spec = imported.spec
    check_vocabulary_size("source", imported.source.tokens, len(spec.source_embedding), checkpoint)
    check_vocabulary_size("target", imported.target.tokens, spec.output.outputs, checkpoint)
    check_codes_are_whole(checkpoint, imported.source, imported.target)
    return imported


def find_checkpoint(path: Path) -> Path:
    if not path.exists():
        raise CheckpointError(f"there is no checkpoint at {path}. Give a file, a folder or demo.")
    if not path.is_dir():
        return path
    if (path / MANIFEST).exists() and (path / STEP).exists():
        raise CheckpointError(f"{path} is a bundle already. Give the checkpoint that it came from.")
    found = _candidates(path) or [
        candidate for inner in sorted(path.glob("[!.]*/")) for candidate in _candidates(inner)
    ]
    if not found:
        endings = ", ".join(_SUFFIXES[:5])
        raise CheckpointError(f"{path} holds no checkpoint ({endings}). Give the file's own path.")
    best = [each for each in found if any(map(_BEST.search, each.relative_to(path).parts))]
    for choices in (best, found):
        if len({choice.resolve() for choice in choices}) == 1:  # links are not other checkpoints
            return choices[0]
    names = sorted((str(each.relative_to(path)) for each in best or found), key=_in_number_order)
    listed = ", ".join(names if len(names) <= 20 else [*names[:3], "...", *names[-16:]])
    raise CheckpointError(
        f"{path} holds {len(names)} checkpoints and no single best: {listed}. "
        f"Give one of them, such as {path / names[-1]}"
    )


def _importers(names: tuple[str, ...]) -> Iterator[Importer]:
    for name in names:
        yield cast(Importer, importlib.import_module(f"{__package__}.{name}"))


def _candidates(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.suffix in _SUFFIXES and path.is_file() and not _is_companion(path)
    ]


def _is_companion(path: Path) -> bool:
    """Shards are found by their importer, from the first one or from the `.pt` beside them."""
    if shard := _SHARD.fullmatch(path.name):
        leaders = [f"{shard[1]}.pt", *([f"{shard[1]}.00.safetensors"] if shard[2] else [])]
        if any(name != path.name and path.with_name(name).exists() for name in leaders):
            return True
    return bool(_NOT_A_MODEL.search(path.name))


def _in_number_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
