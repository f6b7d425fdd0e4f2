"""The table and the chart."""

from collections.abc import Iterator
from typing import Any

from .cases import CASES

OURS = "monarch_rdma"
TITLES = {"host": "One host", "tcp": "TCP on loopback", "delay": "TCP with a round trip of 1 ms"}
Results = dict[str, dict[str, dict[str, Any]]]
"""By route, library and case: seconds, or why there are none."""


def _shown(case: str, outcome: Any) -> str:
    if not isinstance(outcome, float):
        return "" if outcome is None else "failed"
    size = CASES[case][0]
    return f"{size / outcome / 1e9:.3g} GB/s" if size else f"{outcome * 1e6:,.{int(outcome < 1e-4)}f} µs"


def table(results: Results) -> Iterator[str]:
    for route, libraries in results.items():
        yield f"### {TITLES[route]}\n"
        yield f"| case | {' | '.join(libraries)} | our lead over the best from Python |"
        yield "| --- " * (len(libraries) + 2) + "|"
        for case in CASES:
            row = {name: outcomes.get(case) for name, outcomes in libraries.items()}
            theirs = [took for name, took in row.items() if name not in (OURS, "ucx") and isinstance(took, float)]
            lead = f"{min(theirs) / ours:.2f}x" if theirs and isinstance(ours := row.get(OURS), float) else ""
            if any(row.values()):
                yield f"| {case} | {' | '.join(_shown(case, took) for took in row.values())} | {lead} |"
        yield ""
    for route, libraries in results.items():
        for name, outcomes in libraries.items():
            yield from (f"- {name}, {route}, {case}: {why}" for case, why in outcomes.items() if isinstance(why, str))


def chart(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    cases = ["256 MiB read", "256 MiB write", "GPT-2 read", "10,000 x 4 KiB read"]
    drawing, routes = Figure(figsize=(10, 3.6), layout="constrained"), [r for r in ("host", "tcp") if r in results]
    names = list(dict.fromkeys(name for route in routes for name in results[route]))
    for axes, route in zip(drawing.subplots(1, len(routes), squeeze=False)[0], routes, strict=True):
        libraries = results[route]
        for at, name in enumerate(n for n in names if n in libraries):
            times = [libraries[name].get(case) for case in cases]
            rates = [CASES[c][0] / t / 1e9 if isinstance(t, float) else 0 for c, t in zip(cases, times, strict=True)]
            places = [i + (at + 0.5) * 0.84 / len(libraries) - 0.42 for i in range(len(cases))]
            axes.bar(places, rates, 0.8 / len(libraries), label=name, color=f"C{names.index(name)}")
        axes.set(title=TITLES[route], ylabel="GB/s", xticks=range(len(cases)))
        axes.set_xticklabels("\n".join(case.rsplit(" ", 1)) for case in cases)
        axes.spines[["top", "right"]].set_visible(False)
    drawing.legend(*drawing.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    drawing.savefig(path, dpi=110)
