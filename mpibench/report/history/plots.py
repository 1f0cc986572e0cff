"""Draws one check over time, and a map of its nodes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpibench.render.plots import COLOURS
from mpibench.runs.history import Check, Found

_SCALED = ("B/s", "FLOP/s")
_PREFIXES = {1e12: "T", 1e9: "G", 1e6: "M"}
_MOST_LABELS, _MOST_MARKED = 12, 20


def draw_check(check: Check, found: Sequence[Found], figure: Any) -> None:
    """The measurements stand evenly, so that a gap in time takes no room."""
    has_nodes = bool(np.isfinite(check.relative).any())
    panels = figure.subplots(1 + has_nodes, 1, sharex=True, squeeze=False)[:, 0]
    figure.set_size_inches(8, 4.6 if has_nodes else 2.6)
    unit, nights = check.nights[0][0].unit, len(check.nights)
    scale, label = 1.0, unit
    if unit in _SCALED:
        multiple = next((each for each in _PREFIXES if check.speeds.max() >= each), 1e6)
        scale, label = 1 / multiple, _PREFIXES[multiple] + unit
    marker = "o" if nights < 40 else ""
    panels[0].plot(
        scale * check.speeds, marker=marker, label="median node" if has_nodes and unit in _SCALED else "whole"
    )
    named = list(dict.fromkeys(each.host for each in found if each.host))
    if unit in _SCALED:  # in a training, a node's speed is that of its compute alone
        for host, colour in zip(named, COLOURS[1:], strict=False):
            own = scale * check.speeds * check.relative[check.hosts.index(host)]
            panels[0].plot(own, marker=marker, color=colour, linewidth=1, label=f" {host}")
        if named:
            panels[0].legend(loc="lower left", ncols=3, fontsize=8)
    panels[0].set_ylabel(label)
    panels[0].set_ylim(0, 1.1 * panels[0].get_ylim()[1])
    for _, change in [each for each in found if each.change.kind != "outlier"][:_MOST_MARKED]:
        for place, style in ((change.since, "-"), (change.recovered, ":")):
            if place:
                panels[0].axvline(place - 0.5, color="#777777", linestyle=style, linewidth=1, marker="")
    if has_nodes:
        _draw_nodes(check, named, panels[1])
    ticks = range(0, nights, math.ceil(nights / 6))
    times = [night[0].time for night in check.nights]
    form = "%Y-%m-%d" if (times[-1] - times[0]).days >= 3 else "%m-%d %H:%M"
    panels[-1].set_xticks(ticks, [times[n].strftime(form) for n in ticks])


def _draw_nodes(check: Check, named: Sequence[str], axes: Any) -> None:
    """Of many nodes, a row shows the slowest of several, so that none is lost between two pixels."""
    together = math.ceil(len(check.hosts) / 64)
    rows = np.fmin.reduceat(check.relative, range(0, len(check.hosts), together))
    image = axes.imshow(100 * rows, "RdBu", vmin=70, vmax=130, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, ax=axes, label="% of the median node", extend="both", pad=0.01)
    labelled = (
        named[:_MOST_LABELS]
        if named and len(check.hosts) > _MOST_LABELS
        else check.hosts[:: math.ceil(len(check.hosts) / _MOST_LABELS)]
    )
    labels = {check.hosts.index(host) // together: host for host in labelled}
    axes.set_yticks(list(labels), list(labels.values()), fontsize=8)
    axes.grid(visible=False)
