"""Time against the number of replicas."""

from __future__ import annotations

from collections.abc import Mapping

from . import gloo, sharing, simulated

_LINES = {
    sharing.PLAIN: ("each reads from the trainer", "C7", "s-"),
    gloo.SERIES: ("gloo's broadcast", "C1", "^-"),
    sharing.LATER: ("Replica", "C0", "o-"),
    simulated.SERIES: ("Replica, SIMULATED: 140 GB on 400 Gbit/s", "C0", "o--"),
}


def draw(points: Mapping[str, Mapping[int, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="0.85", linewidth=1)
    drawn = {series: sorted(points[series].items()) for series in _LINES if points.get(series)}
    for series, line in drawn.items():
        (label, color, style), real = _LINES[series], series != simulated.SERIES
        axes.plot(*zip(*line, strict=True), style, color=color, label=label, markerfacecolor=color if real else "white")
        text = f"{line[-1][1]:.2f} T" + "\nsimulated" * (not real)
        shift = (24, -3) if series in (sharing.PLAIN, gloo.SERIES) else (0, 7)
        axes.annotate(text, line[-1], shift, textcoords="offset points", ha="center", color=color)
    counts = sorted({count for line in drawn.values() for count, _ in line})
    axes.set(xscale="log", xlabel="replicas, each on a host of its own", ylabel="time until all have the model, in T")
    axes.set_title("T is the time that one reader takes alone", fontsize="medium")
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.minorticks_off()
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.spines[["top", "right"]].set_visible(False)
    if drawn:
        axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=110)
