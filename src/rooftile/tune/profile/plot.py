"""The roofline plot of a profile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rooftile.errors import Error
from rooftile.tune.profile.report import Row
from rooftile.tune.record import show_seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Past this many, the legend would crowd out the plot. The rows come longest first.
_MOST_POINTS = 10


class _Point(NamedTuple):
    label: str
    intensity: float  # FLOP per byte
    rate: float  # GFLOP/s
    peak: float  # GFLOP/s
    bandwidth: float  # GB/s
    peak_label: str


def _points(rows: Sequence[Row]) -> list[_Point]:
    points = []
    for row in rows:
        placed = row.placed
        if not (placed and placed.flop_rate and placed.byte_rate):
            continue
        call, mean = placed.longest, show_seconds(row.seconds / len(row.calls))
        if (work := call.work) and (roof := call.roof) and all(roof):
            share = f"{'~' * placed.estimated}{placed.share:.0%}"
            label = f"{row.name}, {mean}: {share}, {call.bound}-bound"
            rates = (placed.flop_rate / 1e9, roof.peak_flops / 1e9, roof.bandwidth / 1e9)
            intensity = placed.flop_rate / placed.byte_rate
            points.append(_Point(label, intensity, *rates, f"{row.device} {work.dtype}"))
    return points[:_MOST_POINTS]


def _draw_roofs(axes: Axes, points: Sequence[_Point], left: float, right: float) -> None:
    for label, peak in {p.peak_label: p.peak for p in points}.items():
        ridge = min(p.peak / p.bandwidth for p in points if p.peak_label == label)
        axes.plot([ridge, right], [peak, peak], color="0.2")
        text = f"{label} peak, {peak:.0f} GFLOP/s"
        axes.annotate(text, (right, peak), (-4, 7), textcoords="offset points", ha="right")
    labelled = 0.0
    for bandwidth in sorted({p.bandwidth for p in points}):
        peak = max(p.peak for p in points if p.bandwidth == bandwidth)
        axes.plot([left, peak / bandwidth], [left * bandwidth, peak], color="0.2")
        if bandwidth > 1.3 * labelled:  # or the labels would overlap
            labelled = bandwidth
            along = {"rotation_mode": "anchor", "transform_rotates_text": True, "va": "bottom"}
            angle, x = math.degrees(math.atan(bandwidth)), 1.15 * left
            axes.text(x, 1.04 * x * bandwidth, f"{bandwidth:.0f} GB/s", along, rotation=angle)


def roofline_figure(rows: Sequence[Row]) -> Figure:
    """Each row is a dot. There may be several slopes: bandwidth depends on the working set."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("a plot needs matplotlib: pip install 'rooftile[plot]'") from None
    points = _points(rows)
    if not points:
        raise Error(
            "nothing to plot: the profile holds no launch on a real device whose work has both "
            "flops and bytes"
        )
    spread = [x for p in points for x in (p.intensity, p.peak / p.bandwidth)]
    left, right = min(spread) / 3, max(spread) * 3

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    _draw_roofs(axes, points, left, right)
    dots = []
    for index, point in enumerate(points):
        colour, reachable = f"C{index}", min(point.peak, point.intensity * point.bandwidth)
        axes.vlines(point.intensity, point.rate, reachable, color=colour, linestyles=":")
        dots += axes.plot(point.intensity, point.rate, "o", color=colour, markersize=8, zorder=3)
    legend = axes.legend(dots, [p.label for p in points], loc="lower right", fontsize=9)
    for entry in legend.get_texts():
        entry.set_parse_math(False)  # names are the user's
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylabel="GFLOP/s")
    axes.set_ylim(top=2 * max(max(p.peak, p.rate) for p in points))
    axes.set_xlabel("FLOP per byte. A dotted line leads from each call to its roof")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
