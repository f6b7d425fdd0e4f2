"""The table and the chart."""

from collections.abc import Iterator
from statistics import median

from .cases import CASES
from .plan import OURS, ROUTES, is_peer, yardstick
from .rounds import Outcome

Results = dict[str, dict[str, dict[str, Outcome]]]
"""By route, library and case."""


def _shown(case: str, outcome: Outcome | None) -> str:
    if not isinstance(outcome, list):
        return "" if outcome is None else "failed"
    size, took = CASES[case][0], median(outcome)
    return f"{size / took / 1e9:.3g} GB/s" if size else f"{took * 1e6:,.{int(took < 1e-4)}f} µs"


def _lead(row: dict[str, Outcome | None], names: list[str]) -> str:
    """Over whichever of them it is least: the median of the rounds' ratios, with the lowest and the highest."""
    ours = row.get(OURS)
    ratios = {
        name: [theirs / our for our, theirs in zip(ours, took, strict=False)]
        for name in names
        if isinstance(ours, list) and isinstance(took := row.get(name), list)
    }
    if not ratios:
        return ""
    name, each = min(ratios.items(), key=lambda item: median(item[1]))
    return f"{median(each):.2f}x {name} ({min(each):.2f} to {max(each):.2f})"


def table(results: Results) -> Iterator[str]:
    for route, libraries in results.items():
        names = sorted(libraries, key=lambda name: name in ("ucx", "sockets"))
        yield f"### {ROUTES[route]}\n"
        yield f"| case | {' | '.join(names)} | our lead over the best from Python | over the yardstick |"
        yield "| --- " * (len(names) + 3) + "|"
        for case in CASES:
            row = {name: libraries[name].get(case) for name in names}
            leads = _lead(row, list(filter(is_peer, names))), _lead(row, [yardstick(route, case) or ""])
            if any(row.values()):
                yield f"| {' | '.join([case, *(_shown(case, took) for took in row.values()), *leads])} |"
        yield ""
    for route, libraries in results.items():
        for name, outcomes in libraries.items():
            yield from (f"- {name}, {route}, {case}: {why}" for case, why in outcomes.items() if isinstance(why, str))


def chart(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    cases = ["256 MiB read", "256 MiB write", "GPT-2 read", "10,000 x 4 KiB read"]
    routes = [route for route in results if route != "delay"]
    drawing = Figure(figsize=(1 + 4.5 * len(routes), 3.6), layout="constrained")
    names = list(dict.fromkeys(name for route in routes for name in results[route]))
    for axes, route in zip(drawing.subplots(1, len(routes), squeeze=False)[0], routes, strict=True):
        libraries = results[route]
        for at, name in enumerate(n for n in names if n in libraries):
            times = {case: libraries[name].get(case) for case in cases}
            rates = [CASES[c][0] / median(t) / 1e9 if isinstance(t, list) else 0 for c, t in times.items()]
            places = [i + (at + 0.5) * 0.84 / len(libraries) - 0.42 for i in range(len(cases))]
            axes.bar(places, rates, 0.8 / len(libraries), label=name, color=f"C{names.index(name)}")
        axes.set(title=ROUTES[route], ylabel="GB/s", xticks=range(len(cases)))
        axes.set_xticklabels("\n".join(case.rsplit(" ", 1)) for case in cases)
        axes.spines[["top", "right"]].set_visible(False)
    bars = {bar.get_label(): bar for axes in drawing.axes for bar in axes.containers}
    drawing.legend(handles=list(bars.values()), loc="outside right center", frameon=False)
    drawing.savefig(path, dpi=110)
