"""Which model file a name means: a file, a run folder, RUN@STEP or RUN@best. The trainer names the best."""

import json
import math
import re
from pathlib import Path

from gpt2tool.errors import ToolError
from gpt2tool.formats.state_file import read_settings
from gpt2tool.plot.run_log import logs_in, read_run

MOST_LISTED_STEPS = 40


def find_model(name: Path) -> Path:
    """A path that exists as written wins, so a folder may have an @ in its name."""
    if name.exists():
        return newest_model(name) if name.is_dir() else name
    run, _, which = str(name).rpartition("@")
    if not run or "/" in which:
        raise ToolError(f"'{name}' does not exist; give a model file or a run folder")
    if not Path(run).is_dir():
        raise ToolError(f"'{name}' does not exist, and '{run}' is not a folder; give a model file or a run folder")
    models = _models_in(Path(run))
    if which == "best":
        return _best_model(Path(run), models)
    if not (re.fullmatch("[0-9]{1,18}", which) and int(which) in models):
        raise ToolError(f"the run '{run}' has no step '{which}'; after the @ give `best`, or one of {_listed(models)}")
    return models[int(which)]


def newest_model(folder: Path) -> Path:
    """The newest model that has a DONE file, or else the newest of all."""
    return max(reversed(_models_in(folder).values()), key=_is_complete)


def dropout_of(model: Path) -> float:
    """What the run's --dropout was. A model that has outlived its state file goes by the run's next one."""
    step = _step_of(model)
    later = [] if step is None else [path for at, path in _models_in(model.parent).items() if at >= step]
    settings = next((found for path in later if (found := read_settings(path)) is not None), {})
    try:
        if 0 <= (dropout := float(settings.get("--dropout", 0))) < 1:
            return dropout
    except ValueError:
        pass
    raise ToolError(
        f"the state of '{model}' has --dropout={settings['--dropout']}; export a copy of the model file alone"
    )


def _step_of(model: Path) -> int | None:
    name = re.fullmatch(r"model_(\d+)\.bin", model.name)
    return int(name[1]) if name else None


def _models_in(folder: Path) -> dict[int, Path]:
    """In order of their steps."""
    models = sorted((step, path) for path in folder.iterdir() if (step := _step_of(path)) is not None)
    if not models:
        raise ToolError(f"the folder '{folder}' has no model_<step>.bin; give a run folder, or the model file itself")
    return dict(models)


def _marker_of(model: Path) -> Path:
    return model.with_name(model.stem.replace("model", "DONE"))


def _is_complete(model: Path) -> bool:
    return _marker_of(model).exists()


def _best_model(folder: Path, models: dict[int, Path]) -> Path:
    complete = [step for step, path in models.items() if _is_complete(path)]
    best = _best_step(folder, complete[-1], _marker_of(models[complete[-1]])) if complete else None
    if best is None:
        raise ToolError(
            f"the run '{folder}' has no validation loss, so no step is best; after the @ give one of {_listed(models)}"
        )
    if best not in models:
        raise ToolError(
            f"the run '{folder}' had its lowest validation loss at step {best}, which was not kept; train with "
            f"--keep-best 1, or after the @ give one of {_listed(models)}"
        )
    return models[best]


def _best_step(folder: Path, newest: int, marker: Path) -> int | None:
    """The newest DONE file names it. Those of llm.c and of version 0.1.0 are empty, and leave it to the logs."""
    try:
        best = json.loads(marker.read_bytes())["best"]
        return int(best["step"]) if best else None
    except (ValueError, KeyError, TypeError):
        losses = read_run(folder, "").metrics.get("val_loss", {}) if logs_in(folder) else {}
        steps = (step for step, loss in losses.items() if step <= newest and math.isfinite(loss))
        return min(steps, key=losses.__getitem__, default=None)


def _listed(models: dict[int, Path]) -> str:
    steps = [str(step) for step in models]
    if len(steps) > MOST_LISTED_STEPS:
        steps[MOST_LISTED_STEPS // 2 : -MOST_LISTED_STEPS // 2] = ["..."]
    return f"its steps: {', '.join(steps)}"
