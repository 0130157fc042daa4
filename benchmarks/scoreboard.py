"""A race's results, as they are saved, tabled and drawn."""

import itertools
from pathlib import Path
from typing import TypedDict

_WIN, _LOSS, _INK, _GRID = "#2f7ed8", "#d9822b", "#24292f", "#e3e6ea"


class Row(TypedDict):
    file: str
    case: str
    ours: float | None  # tokens a second; None if there is no figure
    peer: float | None
    bar: float | None


class Race(TypedDict):
    date: str
    gpu: str | None
    driver: str | None
    version: str
    peer: str | None
    repeats: int
    rows: list[Row]


def markdown(race: Race) -> str:
    lines = [
        f"{_conditions(race)}. Tokens a second, the median of {race['repeats']}.",
        "",
        "| File | Case | ggufleet | llama.cpp | Ratio | Bar | Met |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    for row in race["rows"]:
        ratio, bar = _ratio(row), row["bar"]
        cells = [
            " ".join(row["file"].rsplit("-", 1)),
            row["case"],
            *("-" if rate is None else f"{rate:,.0f}" for rate in (row["ours"], row["peer"])),
            f"{ratio:.2f}" if ratio else "failed",
            str(bar or ""),
            ("yes" if ratio >= bar else "**no**") if ratio and bar else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw_chart(race: Race, path: Path) -> None:
    """An SVG of the ratios, grouped by file. The same results give the same bytes."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "ggufleet", "text.color": _INK})
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    place, labels = 0.0, {}
    for file, rows in itertools.groupby(race["rows"], lambda row: row["file"]):
        axes.annotate(
            " ".join(file.rsplit("-", 1)),
            (0, place),
            xytext=(-7, 0),
            textcoords="offset points",
            ha="right",
            va="center",
            weight="bold",
            annotation_clip=False,
        )
        for row in rows:
            place += 1
            labels[place] = row["case"]
            ratio = _ratio(row) or 0
            bars = axes.barh(place, ratio, 0.72, color=_WIN if ratio >= 1 else _LOSS)
            backing = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
            axes.bar_label(bars, [f"{ratio:.2f}" if ratio else "failed"], padding=4, bbox=backing)
        place += 1.4
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle="--")
    axes.set_yticks(list(labels), list(labels.values()))
    axes.set_ylim(place - 0.6, -0.7)
    axes.set_xlim(0, 1.1 * max(1, *(_ratio(row) or 0 for row in race["rows"])))
    axes.set_xlabel(_conditions(race), fontsize=7.5, labelpad=8)
    axes.set_title("ggufleet's tokens a second, in times llama.cpp's", loc="left", weight="bold")
    axes.grid(axis="x", color=_GRID)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, pad=7)
    axes.spines[:].set_visible(False)
    figure.set_size_inches(7.5, 0.9 + 0.21 * place)
    figure.savefig(path, metadata={"Date": None})


def _ratio(row: Row) -> float | None:
    return row["ours"] / row["peer"] if row["ours"] and row["peer"] else None


def _conditions(race: Race) -> str:
    hardware = f"{race['gpu']}, driver {race['driver']}" if race["gpu"] else "no GPU named"
    peer = race["peer"] or "a peer that did not start"
    return f"ggufleet {race['version']} and {peer}; {hardware}; {race['date']}"
