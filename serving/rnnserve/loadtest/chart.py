"""Line charts in SVG. They need no script, so a report is one small file that works anywhere."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
DASHED, DOTTED = "6 4", "1 4"

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 64, 540, 12, 262
_LEGEND_TOP, _LEGEND_ROW, _LEGEND_LENGTH = 322, 18, 34
_MARKED_POINTS = 40  # a line with more has no dots
_INK, _GRID = "#444", "#e4e4e4"

Ticks = Sequence[tuple[float, str]]


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]
    colour: str = COLOURS[0]
    dashes: str = "none"


@dataclass(frozen=True)
class Axis:
    title: str
    logarithmic: bool = False
    ticks: Ticks = ()  # chosen from the data unless given


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float) -> None:
        self._logarithmic, self._start, self._end = axis.logarithmic, start, end
        chosen = _log_ticks(values) if axis.logarithmic else _linear_ticks(values)
        self.ticks = axis.ticks or [(value, f"{value:,g}") for value in chosen]

    def __call__(self, value: float) -> float:
        low, high, here = map(self._warp, (self.ticks[0][0], self.ticks[-1][0], value))
        return round(self._start + (self._end - self._start) * (here - low) / (high - low), 1)

    def _warp(self, value: float) -> float:
        return math.log(max(value, self.ticks[0][0])) if self._logarithmic else value


def chart(lines: Sequence[Line], x_axis: Axis, y_axis: Axis) -> Element:
    lines = [line for line in lines if line.points]
    points = [point for line in lines for point in line.points]
    x = _Scale(x_axis, [point[0] for point in points], _LEFT, _RIGHT)
    y = _Scale(y_axis, [point[1] for point in points], _BOTTOM, _TOP)
    height = _LEGEND_TOP + _LEGEND_ROW * math.ceil(len(lines) / 2)
    middle = (_TOP + _BOTTOM) / 2
    return tag(
        "svg",
        tag("rect", width=_WIDTH, height=height, fill="white"),
        *_grid(x, y),
        _text(x_axis.title, (_LEFT + _RIGHT) / 2, _BOTTOM + 36, "middle"),
        tag("g", _text(y_axis.title, -middle, 12, "middle"), transform="rotate(-90)"),
        *(part for line in lines for part in _drawn(line, x, y)),
        *(part for place, line in enumerate(lines) for part in _legend(line, place)),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {height}",
        role="img",
        aria_label=f"{y_axis.title} against {x_axis.title}",
        font_family="system-ui, sans-serif",
        font_size=12,
    )


def _linear_ticks(values: Sequence[float]) -> list[float]:
    top = max([*values, 0]) or 1
    unit = 10.0 ** math.floor(math.log10(top / 6))
    stride = next(unit * factor for factor in (1, 2, 5, 10, 20) if top / (unit * factor) <= 6)
    return [stride * index for index in range(math.ceil(top / stride) + 1)]


def _log_ticks(values: Sequence[float]) -> list[float]:
    positive = [value for value in values if value > 0] or [1]
    low, high = min(positive), max(positive)
    decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    factors = (1, 2, 5) if high / low < 1000 else (1,)
    ladder = [factor * 10.0**decade for decade in decades for factor in factors]
    first = max(tick for tick in ladder if tick <= low)
    last = min(tick for tick in ladder if tick >= high and tick > first)
    return [tick for tick in ladder if first <= tick <= last]


def _grid(x: _Scale, y: _Scale) -> Iterator[Element]:
    for value, label in x.ticks:
        yield tag("line", x1=x(value), x2=x(value), y1=_TOP, y2=_BOTTOM, stroke=_GRID)
        yield _text(label, x(value), _BOTTOM + 17, "middle")
    for value, label in y.ticks:
        yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y(value), y2=y(value), stroke=_GRID)
        yield _text(label, _LEFT - 6, y(value) + 4, "end")


def _drawn(line: Line, x: _Scale, y: _Scale) -> Iterator[Element]:
    yield _stroke(line, [(x(across), y(up)) for across, up in line.points])
    if len(line.points) <= _MARKED_POINTS:
        for across, up in line.points:
            tip = tag("title", f"{line.name}: {up:,g}")
            yield tag("circle", tip, cx=x(across), cy=y(up), r=2.5, fill=line.colour)


def _legend(line: Line, place: int) -> Iterator[Element]:
    row, column = divmod(place, 2)
    left, top = 12 + column * (_WIDTH / 2 - 6), _LEGEND_TOP + row * _LEGEND_ROW
    name = line.name
    if len(name) > _LEGEND_LENGTH:
        name = f"{name[: _LEGEND_LENGTH // 2]}…{name[1 - _LEGEND_LENGTH // 2 :]}"
    yield _stroke(line, [(left, top - 4), (left + 22, top - 4)])
    yield _text(name, left + 28, top, "start")


def _stroke(line: Line, points: Sequence[tuple[float, float]]) -> Element:
    return tag(
        "polyline",
        tag("title", line.name),
        points=" ".join(f"{across},{up}" for across, up in points),
        fill="none",
        stroke=line.colour,
        stroke_width=1.8,
        stroke_dasharray=line.dashes,
        stroke_linecap="round",
        stroke_linejoin="round",
    )


def _text(text: str, x: float, y: float, anchor: str) -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill=_INK)


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """In an attribute's name, `_` stands for `-`, and one at the end is dropped."""
    element = Element(
        name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    )
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element
