"""Draws one sentence's attention: source tokens across, target tokens down."""

import importlib.util
import unicodedata
import warnings
from html import escape
from pathlib import Path

from rnnserve.api.errors import InputError, missing_extra, printable
from rnnserve.api.results import AttentionMap

_INK, _PAPER, _TEXT = "#08306b", "#f2f6fc", "#1f2328"
_CELL, _FONT, _MARGIN = 28, 14, 12  # in pixels
_LONGEST_LABEL = 24
_FAINTEST = 0.004  # one step of an 8-bit colour; leaving fainter cells out keeps long maps small


def check_picture_path(path: Path) -> None:
    """So that a wrong name is reported before the work, not after it."""
    suffix = path.suffix.lower()
    if suffix not in (".svg", ".png", ".pdf"):
        raise InputError(f"cannot tell the picture format of {path}. Use .svg, .png or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}.")
    if suffix != ".svg" and importlib.util.find_spec("matplotlib") is None:
        raise missing_extra("matplotlib", "plot", f"A {suffix} plot, unlike an .svg one,")


def draw_attention(attention: AttentionMap, path: Path) -> None:
    if path.suffix.lower() == ".svg":
        path.write_text(_svg(attention), encoding="utf-8")
    else:
        _draw_with_matplotlib(attention, path)


def _labels(tokens: tuple[str, ...]) -> list[str]:
    labels = map(printable, tokens)
    return [t if len(t) <= _LONGEST_LABEL else t[: _LONGEST_LABEL - 1] + "…" for t in labels]


def _width(label: str) -> int:
    ems = sum(1.0 if unicodedata.east_asian_width(c) in "WFA" else 0.66 for c in label)
    return round(ems * _FONT)


def _svg(attention: AttentionMap) -> str:
    across, down = _labels(attention.source_tokens), _labels(attention.target_tokens)
    slanted = [round(_width(label) * 0.71) for label in across]  # at 45 degrees
    left = _MARGIN + max(map(_width, down), default=0) + 6
    top = _MARGIN + max(slanted) + _FONT
    right, bottom = left + _CELL * len(across), top + _CELL * len(down)
    overhang = max(left + _CELL * (i + 1) + extent for i, extent in enumerate(slanted))
    width, height = max(overhang, left + 150) + _MARGIN, bottom + 32 + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="{_FONT}" '
        f'fill="{_TEXT}" role="img">',
        "<title>Attention weights: source tokens across, target tokens down</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<rect x="{left}" y="{top}" width="{right - left}" height="{bottom - top}" '
        f'fill="{_PAPER}"/>',
    ]
    for column, label in enumerate(across):
        place = f"translate({left + _CELL * column + _CELL // 2} {top - 6}) rotate(-45)"
        parts.append(f'<text transform="{place}">{escape(label)}</text>')
    for row, (label, weights) in enumerate(zip(down, attention.weights, strict=True)):
        y = top + _CELL * row
        parts.append(f'<text x="{left - 6}" y="{y + 19}" text-anchor="end">{escape(label)}</text>')
        parts += [
            f'<rect x="{left + _CELL * column}" y="{y}" width="{_CELL}" height="{_CELL}" '
            f'fill="{_INK}" fill-opacity="{weight:.3f}"><title>{weight:.3f}</title></rect>'
            for column, weight in enumerate(weights)
            if weight >= _FAINTEST
        ]
    parts += [
        f'<linearGradient id="scale"><stop stop-color="{_PAPER}"/>'
        f'<stop offset="1" stop-color="{_INK}"/></linearGradient>',
        f'<text x="{left}" y="{bottom + 27}">0</text>',
        f'<rect x="{left + 14}" y="{bottom + 16}" width="112" height="12" fill="url(#scale)"/>',
        f'<text x="{left + 132}" y="{bottom + 27}">1</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)


def _draw_with_matplotlib(attention: AttentionMap, path: Path) -> None:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.figure import Figure

    across, down = _labels(attention.source_tokens), _labels(attention.target_tokens)
    cell = min(0.3, 30 / max(len(across), len(down)))  # in inches
    figure = Figure(figsize=(cell * len(across), cell * len(down)))
    axes = figure.add_axes((0, 0, 1, 1))
    colours = LinearSegmentedColormap.from_list("attention", [_PAPER, _INK])
    image = axes.imshow(attention.weights, cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    axes.xaxis.tick_top()
    plain = {"parse_math": False, "usetex": False, "fontsize": max(cell * 34, 1)}
    slanted = {"rotation": 45, "ha": "left", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(across)), across, minor=False, **plain, **slanted)
    axes.set_yticks(range(len(down)), down, minor=False, **plain)
    scale = axes.inset_axes((0, -1 / len(down), 1, 0.4 / len(down)))
    figure.colorbar(image, cax=scale, orientation="horizontal", ticks=[0, 1])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the picture itself shows a missing glyph
        figure.savefig(path, dpi=130, bbox_inches="tight")
