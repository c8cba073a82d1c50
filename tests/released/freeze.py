"""Records what a release writes and answers. Run it once for each released format, on that release's code.

Put the scripts, configs and data into tests/released/format_N/project, and then run:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/freeze.py tests/released/format_N
"""

import hashlib
import json
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import uses

import hvdtrain


def stop(project):
    """Leave each run unfinished, and one trial of the sweep."""
    for name, step in uses.STOPS.items():
        uses.train(project, name, stop=step)
    uses.sweep_scores(project)


def measure(project):
    """What the release makes of the stopped runs."""
    values = {"sample": hvdtrain.sample(project / "gpt", "the ", length=12, temperature=0)}
    for name in uses.STOPS:
        stopped = uses.use(project, name)
        result = uses.train(project, name)
        resumed = {"result": result, "weights": uses.weights(hvdtrain.load_model(project / name))}
        values[name] = {"stopped": stopped, "resumed": resumed}
    values["two_fits"]["log"] = (project / "two_fits.csv").read_text()
    values["sweep"] = uses.sweep_scores(project)
    for name in uses.SCRIPTS:
        values[name]["plain Python"] = uses.in_plain_python(project, name)
    return values


def anonymous(text, project):
    for own, general in ((project, "/project"), (sys.executable, "python"), (Path(__file__).parent, ".")):
        text = text.replace(str(own), general)
    return text.replace(f'"{socket.gethostname()}"', '"node"').replace(
        f" on {socket.gethostname()}", " on node"
    )


def remove_traces_of_the_machine(folder, project):
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml", ".log"):
            path.write_text(anonymous(path.read_text(), project))
        if path.name == "checkpoint.json":
            manifest = json.loads(path.read_text())
            del manifest["sha256"]
            digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
            path.write_text(json.dumps(manifest | {"sha256": digest}))


def main(target):
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(shutil.copytree(target / "project", Path(scratch, "project")))
        stop(project)
        shutil.copytree(project, target / "project", dirs_exist_ok=True)
        remove_traces_of_the_machine(target / "project", project)
        (target / "values.json").write_text(anonymous(json.dumps(measure(project)), project) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
