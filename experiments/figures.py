"""Where the experiments put their figures: `results/`, or the folder that FIGURES names."""

import os
from pathlib import Path

import matplotlib.pyplot as plt


def panels(count):
    figure, axes = plt.subplots(1, count, figsize=(4.2 * count, 3.4), layout="constrained")
    return figure, axes


def save(figure, name):
    path = Path(os.environ.get("FIGURES", "results"), f"{name}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    plt.close(figure)
    print(f"Saved {path}")
