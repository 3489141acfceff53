"""Pictures, all drawn by matplotlib. It is imported only when one is asked for."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnserve.api.errors import InputError, printable
from rnnserve.api.output import write_file
from rnnserve.api.results import AttentionMap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Labels are users' text, so they are never read as formulas, and an SVG keeps them as text.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "rnnserve"}
_NO_METADATA = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type"))}


def render(draw: Callable[["Figure"], None], form: str = "svg") -> bytes:
    import matplotlib.style
    from matplotlib.figure import Figure

    picture = io.BytesIO()
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the picture itself shows a missing glyph
        draw(figure := Figure())
        metadata = _NO_METADATA.get(form)
        figure.savefig(picture, format=form, dpi=130, bbox_inches="tight", metadata=metadata)
    return picture.getvalue()


def label(text: str, longest: int) -> str:
    text, half = printable(text), longest // 2
    return text if len(text) <= longest else f"{text[:half]}…{text[1 - half :]}"


def check_picture_path(path: Path) -> None:
    """So that a wrong name is reported before the work, not after it."""
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise InputError(f"cannot tell the picture format of {path}. Use .svg, .png or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}.")


def draw_attention(attention: AttentionMap, path: Path) -> None:
    write_file(path, render(partial(heat_map, attention), path.suffix[1:].lower()))


def heat_map(attention: AttentionMap, figure: "Figure") -> None:
    """Source tokens across, target tokens down."""
    across = [label(token, 24) for token in attention.source_tokens]
    down = [label(token, 24) for token in attention.target_tokens]
    cell = min(0.3, 30 / max(len(across), len(down)))  # in inches
    figure.set_size_inches(cell * len(across), cell * len(down))
    axes = figure.add_axes((0, 0, 1, 1))
    image = axes.imshow(attention.weights, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.xaxis.tick_top()
    axes.tick_params(labelsize=max(cell * 34, 1))
    axes.set_xticks(range(len(across)), across, rotation=45, ha="left", rotation_mode="anchor")
    axes.set_yticks(range(len(down)), down)
    scale = axes.inset_axes((0, -1 / len(down), 1, 0.4 / len(down)))
    figure.colorbar(image, cax=scale, orientation="horizontal", ticks=[0, 1])
