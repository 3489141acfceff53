"""`rnnserve build`: TensorRT engines for a bundle, on this machine's GPU."""

from functools import partial
from pathlib import Path
from typing import Literal

import click

_EXAMPLES = """\b
Examples:
  rnnserve build my-bundle --precision fp16
  rnnserve serve my-bundle --backend tensorrt
"""


@click.command(epilog=_EXAMPLES)
@click.argument("bundle", required=False, type=click.Path(path_type=Path))
@click.option("--precision", type=click.Choice(["fp32", "fp16"]), default="fp32", show_default=True)
@click.option("--no-plugin", is_flag=True, help="Build attention from standard operators.")
@click.option("--force", is_flag=True, help="Build even if the cache has these engines.")
def build(
    bundle: Path | None, precision: Literal["fp32", "fp16"], no_plugin: bool, force: bool
) -> None:
    """Build, check and cache TensorRT engines for BUNDLE, or for the demo."""
    from rnnserve.backends.choice import require_gpu_bundle
    from rnnserve.backends.gpu.requirements import require_tensorrt
    from rnnserve.backends.gpu.shapes import TOLERANCE
    from rnnserve.bundle.demo import demo_bundle
    from rnnserve.bundle.reader import open_bundle

    opened = open_bundle(bundle or demo_bundle())
    require_gpu_bundle(opened.manifest)
    require_tensorrt("rnnserve build")
    from rnnserve_export.tensorrt.engines import build_engines

    tell = partial(click.echo, err=True)
    built = build_engines(opened, precision, plugin=not no_plugin, force=force, tell=tell)
    click.echo(f"{'Up to date' if built.reused else 'Built'}: {built.path}")
    click.echo(f"{precision}, {'without' if no_plugin else 'with'} the attention plugin.")
    click.echo(
        f"Log-probabilities are within {built.difference:.1e} of the CPU's "
        f"(limit {TOLERANCE[precision]:g})."
    )
