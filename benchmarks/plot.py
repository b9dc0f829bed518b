"""Draw docs/iteration.svg from the table in docs/benchmarks.md. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#1f6fd0", "#6a6a6a"
# Our packed points lie close to the next, so their labels go below and above.
OFFSETS = {"packed moments, 16": (-4, -13), "packed moments, 24": (-4, 12)}


def read_table() -> list[list[str]]:
    text = (DOCS / "benchmarks.md").read_text()
    lines = text[text.index("| rule | stack |") :].partition("\n\n")[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def short(stack: str) -> str:
    for words in " bfloat16,", " moments", ", compiled loss":
        stack = stack.replace(words, "", 1)
    return stack.replace("Cut Cross Entropy", "CCE").rstrip(":")


def main() -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "iteration", "font.size": 9})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained", sharex=True)
    for panel, wanted in zip(panels, ("AdamW", "Muon"), strict=True):
        for rule, stack, milliseconds, peak, _ in read_table():
            if rule != wanted:
                continue
            point = float(peak), float(milliseconds)
            colour = OURS if stack.startswith("shardstep") else THEIRS
            panel.plot(*point, "o", color=colour)
            offset = next((at for words, at in OFFSETS.items() if words in stack), (6, -3))
            panel.annotate(
                short(stack), point, offset, textcoords="offset points", color=colour, size=8
            )
        panel.set(title=wanted, xlabel="peak memory, GiB", xlim=(15, 36))
        panel.margins(y=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("ms an iteration")
    figure.savefig(DOCS / "iteration.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
