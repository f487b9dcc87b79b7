"""Draws a loss race: validation loss against time."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from race_runs import Curve, Setup


def draw(races: dict[str, list[Curve]], setup: Setup, time_label: str, path: Path) -> None:
    """A line is the mean over seeds, and its band their range. The first line's end sets the loss to reach."""
    figure = Figure(figsize=(6.4, 3.6), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    for name, curves in races.items():
        # The untrained model's loss would flatten the rest.
        seconds = np.mean([curve.seconds[1:] for curve in curves], axis=0)
        losses = np.array([curve.losses[1:] for curve in curves])
        label = f"{name}: {curves[0].steps[-1] * setup.step_tokens / 1e6:.1f}M tokens"
        (line,) = axes.plot(seconds, losses.mean(axis=0), marker=".", linewidth=1.4, label=label)
        axes.fill_between(seconds, losses.min(axis=0), losses.max(axis=0), color=line.get_color(), alpha=0.18, lw=0)
    goal = np.mean([curve.final_loss for curve in next(iter(races.values()))])
    axes.axhline(float(goal), color="C0", linestyle=":", linewidth=1)
    axes.set_title(f"{setup.sizes}: mean and range over seeds", loc="left", fontsize=11)
    axes.set(xlabel=time_label, ylabel="Validation loss, nats a byte", xlim=(0, None))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loss"}):
        figure.savefig(path, metadata={"Date": None})
