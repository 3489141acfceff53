"""`rnnserve export`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rnnserve.api.errors import InputError
from rnnserve.api.options import Options
from rnnserve.bundle.manifest import Capacity, Precision
from rnnserve_export.cli.import_options import FILE, checkpoint_path, import_options

if TYPE_CHECKING:
    from rnnserve_export.importers.base import Overrides

_Command = Callable[..., None]
_DEFAULT = Capacity()
_DIFFERENCES_SHOWN = 50


def _limit(flag: str, default: int, largest: int, text: str) -> Callable[[_Command], _Command]:
    text = f"{text}  [default: {default}]"
    return click.option(flag, type=click.IntRange(1, largest), metavar="N", help=text)


@click.command(
    epilog="\b\nExamples:\n"
    "  rnnserve export demo -o en-fr\n"
    "  rnnserve export run/model_step_50000.pt -o de-en --verify test.de toolkit.en"
)
@click.argument("checkpoint", type=click.Path())
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="BUNDLE",
    type=click.Path(path_type=Path),
    help="The folder to write. A bundle that is there is replaced.",
)
@click.option("--precision", type=click.Choice(["fp32", "int8"]), default="fp32", show_default=True)
@import_options
@_limit("--max-source-length", _DEFAULT.source_length, 1 << 16, "Most tokens in a source sentence.")
@_limit("--max-batch", _DEFAULT.slots, 4096, "Most sentences that are decoded at once.")
@_limit("--max-rows", _DEFAULT.rows, 16384, "Most hypotheses that are decoded at once.")
@_limit("--max-beam", _DEFAULT.beam, 256, "The largest beam and top-k.")
@click.option(
    "--shortlist",
    type=FILE,
    metavar="CORPUS",
    help="Learn from this source text which output tokens each sentence needs.",
)
@click.option(
    "--verify",
    type=FILE,
    nargs=2,
    metavar="SOURCE TOOLKIT_OUTPUT",
    help="Translate SOURCE, show the lines that differ from the toolkit's, and fail if any do.",
)
@click.option("--beam", type=int, metavar="N", help="For --verify: the toolkit's beam.")
@click.option("--max-length", type=int, metavar="N", help="For --verify: its longest output.")
@click.option("--length-penalty", type=float, metavar="X", help="For --verify: its alpha.")
@click.option("--encoding", help="Of the files for --shortlist and --verify.  [default: detected]")
def export(
    checkpoint: str,
    output: Path,
    precision: Precision,
    overrides: "Overrides",
    shortlist: Path | None,
    verify: tuple[Path, Path] | None,
    beam: int | None,
    max_length: int | None,
    length_penalty: float | None,
    encoding: str | None,
    **limits: int | None,
) -> None:
    """Turn a checkpoint into a bundle that every other command can run.

    CHECKPOINT is a file, a toolkit's model folder, or "demo". It may come from OpenNMT-py, Eole,
    JoeyNMT, Marian, `rnnserve train` or your own PyTorch code. None of its code is run.
    """
    from rnnserve.api.text_files import read_lines
    from rnnserve.bundle.writer import check_destination
    from rnnserve_export.description import aligned, describe_imported
    from rnnserve_export.importers.detection import import_checkpoint
    from rnnserve_export.pipeline import export_bundle
    from rnnserve_export.verification import read_pairs

    options = Options(beam=beam, max_length=max_length, length_penalty=length_penalty)
    if verify is None and options != Options():
        raise click.UsageError("--beam, --max-length and --length-penalty apply to --verify only.")
    check_destination(output)
    pairs = read_pairs(*verify, encoding) if verify else []
    imported = import_checkpoint(checkpoint_path(checkpoint), overrides)
    capacity = _capacity(imported.decoding.beam, beam or 1, limits)
    click.echo("\n".join(aligned(describe_imported(imported))))
    if capacity.beam < imported.decoding.beam:
        click.echo(f"--max-beam lowers the default beam to {capacity.beam}.")
    report = export_bundle(
        imported,
        output,
        precision=precision,
        capacity=capacity,
        shortlist_corpus=read_lines(shortlist, encoding, flag="--encoding") if shortlist else None,
    )
    click.echo("\n".join(report.lines()))
    if pairs:
        _verify(output, pairs, options)


def _capacity(default_beam: int, verified_beam: int, given: dict[str, int | None]) -> Capacity:
    """What is not given follows from what is."""
    needed = max(default_beam, verified_beam)
    beam = given["max_beam"] or max(needed, min(_DEFAULT.beam, given["max_rows"] or _DEFAULT.beam))
    slots = given["max_batch"] or _DEFAULT.slots
    rows = given["max_rows"] or min(16384, max(beam, slots * _DEFAULT.rows // _DEFAULT.slots))
    if beam < verified_beam:
        raise InputError(f"--beam {verified_beam} is above --max-beam {beam}.")
    if rows < beam:
        raise InputError(f"--max-rows must be at least the largest beam, which is {beam}.")
    length = given["max_source_length"] or _DEFAULT.source_length
    return Capacity(source_length=length, slots=slots, rows=rows, beam=beam)


def _verify(bundle: Path, pairs: list[tuple[str, str]], options: Options) -> None:
    from rnnserve_export.description import aligned
    from rnnserve_export.verification import find_differences

    count = 0
    for count, found in enumerate(find_differences(bundle, pairs, options), 1):
        if count <= _DIFFERENCES_SHOWN:
            rows = [("source", found.source), ("toolkit", found.toolkit), ("rnnserve", found.ours)]
            click.echo("\n  ".join([f"Line {found.line}", *aligned(rows)]))
    if count > _DIFFERENCES_SHOWN:
        click.echo(f"... and {count - _DIFFERENCES_SHOWN} more.")
    click.echo(f"Verified: {len(pairs) - count} of {len(pairs)} lines equal the toolkit's.")
    if count:
        raise click.ClickException(
            f"the bundle was written, but differs on {count} of {len(pairs)} lines. "
            "Check that --beam, --max-length and the tokenizer are those of the toolkit's run."
        )
