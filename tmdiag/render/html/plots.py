"""Geometry for the macros `plot` (SVG) and `bar_chart` (HTML). The style sheet has the colours.

User-supplied names appear only in bar charts, where HTML wraps them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

_Values = Sequence[float]
TickFormatter = Callable[[float], str]
SeriesStyle = Literal["main", "second", "reference", "band", "good", "mark", "data", "learned"]

_MAX_TICK_STEPS = 6
_MAX_MARKERS = 40


class Bar(NamedTuple):
    name: str
    value: float
    text: str
    style: str = "main"
    whisker: tuple[float, float] | None = None
    note: str = ""


class BarChart(NamedTuple):
    rows: Sequence[Bar]
    low: float
    high: float
    omitted_count: int = 0

    def format_span(self, *bounds: float) -> str:
        """Return the CSS that stretches an element between two values, clipped to the axis."""
        fractions = ((bound - self.low) / (self.high - self.low) for bound in sorted(bounds))
        left, right = (min(1, max(0, fraction)) for fraction in fractions)
        return f"left:{left:.2%};width:{right - left:.2%}"


class Series(NamedTuple):
    name: str
    """The legend entry, or "" for none."""
    style: SeriesStyle
    points: Sequence[tuple[Any, ...]]
    """(x, y) on a line, which a y of None interrupts, or (height, left, right) in a histogram."""

    @property
    def markers(self) -> Sequence[tuple[Any, ...]]:
        if self.style in ("reference", "band", "mark") or len(self.points) > _MAX_MARKERS:
            return []
        return [point for point in self.points if point[1] is not None]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[tuple[float, str]]
    """(position, label) in ascending order. The first and last positions bound the axis."""

    @classmethod
    def from_values(
        cls, title: str, values: Iterable[float], format_tick: TickFormatter, min_step: float
    ) -> Self:
        """Build an axis that covers `values`, with a step of 1, 2 or 5 times a power of ten."""
        low, *_, high = sorted(2 * list(values))
        raw_step = max((high - low) / (_MAX_TICK_STEPS - 1), min_step)
        power = 10.0 ** math.floor(math.log10(raw_step))
        step = next(power * k for k in (1, 2, 5, 10) if power * k >= raw_step * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        first -= first == last and first > 0
        positions = (index * step for index in range(first, max(last, first + 1) + 1))
        return cls(title, [(position, format_tick(position)) for position in positions])

    @classmethod
    def from_counts(cls, title: str, values: Iterable[float]) -> Self:
        return cls.from_values(title, [0, *values], format_compact, 1)

    @classmethod
    def from_fractions(cls, title: str, values: Iterable[float], min_step: float = 0.01) -> Self:
        return cls.from_values(title, values, lambda fraction: f"{100 * fraction:.6g}%", min_step)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return self.ticks[0][0], self.ticks[-1][0]

    def normalize(self, value: float) -> float:
        """Map `value` linearly from the axis's bounds to [0, 1]."""
        low, high = self.bounds
        return (value - low) / (high - low)


@dataclass(frozen=True)
class Plot:
    """A line plot or histogram. SVG coordinates start at the top left corner of the axes."""

    x: Axis
    y: Axis
    series: Sequence[Series]
    has_bars: bool = False
    width: int = 300
    height: int = 170

    @property
    def legend(self) -> list[Series]:
        return [series for series in self.series if series.name]

    def scale_x(self, x: float) -> float:
        return round(self.width * self.x.normalize(x), 1)

    def scale_y(self, y: float) -> float:
        return round(self.height * (1 - self.y.normalize(y)), 1)

    def format_path(self, series: Series) -> str:
        """Return the `d` attribute of the SVG path that draws `series`."""
        if self.has_bars:
            return "".join(
                f"M{self.scale_x(left)} {self.height}V{self.scale_y(top)}"
                f"H{self.scale_x(right)}V{self.height}z"
                for top, left, right in series.points
            )
        (left, right), (bottom, top) = self.x.bounds, self.y.bounds
        x_unit, y_unit = self.width / (right - left), self.height / (top - bottom)
        return "".join(
            "M" + " ".join([f"{(x - left) * x_unit:.1f} {(top - y) * y_unit:.1f}" for x, y in run])
            for is_gap, run in groupby(series.points, key=lambda point: point[1] is None)
            if not is_gap
        )


def format_compact(value: float) -> str:
    """Format `value` with three significant digits and an SI suffix, such as `1.25k`."""
    for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def build_band(name: str, xs: _Values, lows: _Values, highs: _Values) -> Series:
    """Return the outline of the area between the lines (xs, lows) and (xs, highs)."""
    upper, lower = zip(xs, highs, strict=True), zip(xs[::-1], lows[::-1], strict=True)
    return Series(name, "band", [*upper, *lower])


def build_line_plot(x: Axis, y: Axis, *all_series: Series) -> Plot:
    return Plot(x, y, [series for series in all_series if series.points])


def build_histogram(x: Axis, y: Axis, *all_series: Series) -> Plot:
    return Plot(x, y, [series for series in all_series if series.points], has_bars=True)
