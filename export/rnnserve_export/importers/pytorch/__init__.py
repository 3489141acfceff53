"""Anyone's own PyTorch model: a file of tensors, and a YAML map of their names and wiring."""

from rnnserve.api.errors import CheckpointError
from rnnserve.bundle.manifest import Decoding
from rnnserve_export.imported import Imported
from rnnserve_export.importers.base import Overrides
from rnnserve_export.importers.pytorch.map_file import find_map, read_map
from rnnserve_export.importers.pytorch.model import build_spec
from rnnserve_export.importers.pytorch.modules import Modules
from rnnserve_export.importers.pytorch.vocabulary import Vocabulary
from rnnserve_export.readers.checkpoint import CheckpointFile
from rnnserve_export.readers.tensor_names import named_tensors


def recognise(checkpoint: CheckpointFile) -> bool:
    return bool(named_tensors(checkpoint.content))


def load(checkpoint: CheckpointFile, overrides: Overrides) -> Imported:
    path = overrides.config or find_map(checkpoint.path)
    if path is None:
        raise CheckpointError(
            f"{checkpoint.path} is not from a toolkit that rnnserve knows. If it is your own "
            "recurrent model, list its tensors with 'rnnserve inspect', write a map of them as in "
            "docs/importing.md, and give it with --config."
        )
    plan = read_map(path)
    modules = Modules(checkpoint, plan, path)
    spec = build_spec(plan, modules)
    modules.finish()
    source, target = (
        Vocabulary(checkpoint, overrides, plan, path, "source", len(spec.source_embedding)),
        Vocabulary(checkpoint, overrides, plan, path, "target", spec.output.outputs),
    )
    search = plan.decoding
    return Imported(
        toolkit="PyTorch",
        spec=spec,
        source=source.side(plan.source.prefix, plan.source.suffix),
        target=target.side(),
        decoding=Decoding(
            rule="opennmt",
            start=target.id("start", plan.target.start, len(spec.target_embedding)),
            end=target.id("end", plan.target.end),
            banned=tuple(target.id("banned", token) for token in plan.target.banned),
            beam=search.beam,
            length_penalty=search.length_penalty,
            alpha=search.alpha,
            max_length=search.max_length,
            **({"length_extra": search.max_length} if search.max_length else {}),
        ),
    )
