"""Draw docs/speed.svg from the first table of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
MARKS = {"Flax": "o", "Equinox": "s", "PyTorch": "^"}

page = (DOCS / "performance.md").read_text(encoding="utf-8")
rows = page.split("| T, B, H |")[1].split("| Geometric")[0].splitlines()[2:]
shapes, *columns = zip(*(row[2:-2].split(" | ") for row in rows), strict=True)
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
figure, axes = plt.subplots(1, 2, figsize=(8, 3.8), sharey=True, layout="constrained")
for ax, kind, ratios in zip(axes, ["LSTM", "GRU"], [columns[1:4], columns[5:]], strict=True):
    for (peer, mark), column in zip(MARKS.items(), ratios, strict=True):
        ax.semilogx([float(cell[:-1]) for cell in column], shapes, mark, label=peer, markersize=5)
    ticks = [1, 2, 4, 8] if kind == "LSTM" else [1, 2, 4, 8, 16, 32, 64, 128]
    ax.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    ax.minorticks_off()
    ax.axvline(1, color="black", linewidth=0.8)
    ax.grid(alpha=0.3)
    ax.set(title=f"{kind}, forward and backward", xlabel="nnlib's speed over the peer's")
axes[0].set_ylabel("steps, batch, units")
axes[0].invert_yaxis()
axes[1].legend(loc="lower right")
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
