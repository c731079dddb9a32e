"""Draws the runs that `quality.py --logs` kept, a column for each folder. It needs matplotlib.

python bench/plot_losses.py losses.svg dense moe
"""

import argparse
import json
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt

# The steps that a point is the mean of.
STRIDE = 20


def curve(log: Path) -> tuple[list[float], list[float]]:
    """Millions of tokens, and the training loss."""
    *steps, _ = map(json.loads, log.read_text().splitlines())
    spans = [steps[start : start + STRIDE] for start in range(0, len(steps) - STRIDE + 1, STRIDE)]
    return [span[-1]["tokens"] / 1e6 for span in spans], [mean(step["loss"] for step in span) for span in spans]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    args = parser.parse_args()

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fp8", "font.size": 9})
    size = (5 * len(args.folders), 6)
    figure, axes = plt.subplots(2, len(args.folders), figsize=size, sharex=True, sharey="row", squeeze=False)
    colors: dict[str, str] = {"bf16": "black"}
    for folder, (losses, gaps) in zip(args.folders, axes.T, strict=True):
        for log in sorted(folder.glob("*.jsonl")):
            (recipe, seed), (tokens, loss) = log.stem.split("."), curve(log)
            color = colors.setdefault(recipe, f"C{len(colors) - 1}")
            style = {"color": color, "linewidth": 1, "linestyle": "-" if seed == "0" else "--"}
            losses.plot(tokens, loss, label=f"{recipe}, seed {seed}", **style)
            # The same seed has the same batches.
            _, baseline = curve(folder / f"bf16.{seed}.jsonl")
            gaps.plot(tokens, [100 * (own / other - 1) for own, other in zip(loss, baseline, strict=True)], **style)
        losses.set(title=folder.name)
        losses.legend(frameon=False)
        gaps.set(xlabel="Millions of tokens")
    axes[0, 0].set(ylabel="Training loss")
    axes[1, 0].set(ylabel="Above bf16 with the same seed, %")
    figure.tight_layout()
    figure.savefig(args.out, metadata={"Date": None} if args.out.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
