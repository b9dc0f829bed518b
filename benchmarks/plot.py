"""Draw docs/muon.svg from the table in docs/benchmarks.md. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "torch": "#b8b8b8",
    "gram-newton-schulz": "#7a7a7a",
    "shardstep": "#1f6fd0",
    "floor": "#bcd6f5",
}


def read_table() -> dict[str, dict[str, str]]:
    text = (DOCS / "benchmarks.md").read_text()
    lines = text[text.index("| Muon, float32 |") :].partition("\n\n")[0].splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(titles, row, strict=True)) for row in rows}


def main() -> None:
    table = read_table()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "muon", "font.size": 9})
    figure, panels = pyplot.subplots(
        1, len(table), figsize=(9, 1.9), sharey=True, layout="constrained"
    )
    for panel, (workload, row) in zip(panels, table.items(), strict=True):
        times = [float(row[who]) for who in COLOURS]
        panel.bar_label(panel.barh(list(COLOURS), times, color=COLOURS.values()), fmt=" %.1f")
        panel.set(title=workload, xticks=[], xlim=(0, 1.3 * max(times)), ylim=(3.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Milliseconds for one Muon step with clipping, on an H200", fontsize=9)
    figure.savefig(DOCS / "muon.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
