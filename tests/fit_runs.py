"""Running the cases of `fit` on every rank of one job.

    python -m tests.fit_runs FOLDER BACKEND:NAME...

writes each rank's findings to FOLDER/BACKEND-NAME.json. test_fit.py judges them.
"""

import inspect
import json
import sys
import warnings
from pathlib import Path

import hvdtrain  # isort: skip
import keras
import numpy as np
import pytest

from tests.fit_cases import CASES

_OURS_ALONE = ("for_keras", "data", "stop_at")


class KindOfStep(hvdtrain.Hook):
    def start(self, run):
        self.state["name"] = type(run.step).__name__


def made(name, folder):
    keras.utils.set_random_seed(3)
    model, arguments = CASES[name](*[folder][: len(inspect.signature(CASES[name]).parameters)])
    return model, {"epochs": 3, "shuffle": False, "verbose": 0} | arguments


def outcome(model, history):
    values = {name: np.array(values).tolist() for name, values in history.history.items()}
    weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()]).tolist()
    return {"weights": weights, "history": values, "epochs": history.epoch}


def by_keras(name, folder):
    model, arguments = made(name, folder)
    own = {key: value for key, value in arguments.items() if key not in _OURS_ALONE}
    with warnings.catch_warnings(action="ignore"):
        return outcome(model, model.fit(**own | arguments.get("for_keras", {})))


def by_us(name, folder, run, **settings):
    model, arguments = made(name, folder)
    own = {key: value for key, value in arguments.items() if key == "data" or key not in _OURS_ALONE}
    kind = KindOfStep()
    history = hvdtrain.fit(model, **own, run_dir=folder / run, tensorboard=False, hooks=[kind], **settings)
    return outcome(model, history) | {"step": kind.state["name"]}


def findings(name, folder, **settings):
    """Of an unbroken fit, of one that was stopped in its second epoch, and of a call after its end."""
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        found = {"unbroken": by_us(name, folder, "unbroken", **settings)}
        with pytest.raises(hvdtrain.Stopped):
            by_us(name, folder, "stopped", stop={"step": made(name, folder)[1].get("stop_at", 6)}, **settings)
        found["resumed"] = by_us(name, folder, "stopped", **settings)
        found["again"] = by_us(name, folder, "stopped", **settings)
    found["warnings"] = sorted({str(warning.message) for warning in caught})
    if not name.startswith("random") and hvdtrain.init(settings["backend"]).rank == 0:
        found["keras"] = by_keras(name, folder)
    return found


def main(folder, *names):
    for backend, name in (name.split(":") for name in names):
        cluster = hvdtrain.init("auto" if backend == "gloo" else backend)
        found = cluster.gather(
            findings(name, Path(folder, f"{backend}-{name}"), backend=cluster.backend.name)
        )
        if cluster.rank == 0:
            Path(folder, f"{backend}-{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
