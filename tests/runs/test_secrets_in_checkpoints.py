"""Made-up secrets that a script's own objects hold reach nothing that others can read."""

import pytest

import hvdtrain
from hvdtrain.runs.folder import RunFolder
from tests.helpers.command_line import command
from tests.helpers.jobs import run
from tests.helpers.leaks import files_holding, open_to_others

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]

FROM_OUTSIDE = {
    "HF_TOKEN": "hf_Zq83kdlWpx0aa71mzQ",
    "SOME_VALUE": "unmarked-4417-walrus",
    "argument": "c0rrect-h0rse-battery",
}
IN_THE_CODE = {
    "module": "m0dule-held-7731",
    "literal": "in-the-scr1pt-9920",
    "url": "p4ssw0rd-in-url",
    "pin": "88123457",
}

SCRIPT = f"""
import argparse, os
import keras, numpy as np, tensorflow as tf
import credentials

parser = argparse.ArgumentParser()
parser.add_argument("--db-password")
args = parser.parse_args()
args.hub, args.other, args.gain = os.environ["HF_TOKEN"], os.environ["SOME_VALUE"], 2.0
SETTINGS = {{"key": credentials.KEY, "db": "mysql://me:{IN_THE_CODE["url"]}@db/x"}}
SETTINGS |= {{"pin": {IN_THE_CODE["pin"]}, "calls": 0}}
SETTINGS |= {{"anything": os.environ["SOME_VALUE"], os.environ["HF_TOKEN"]: "as a key"}}


class Net(keras.Model):
    def __init__(self, args, note="{IN_THE_CODE["literal"]}"):
        super().__init__()
        self.args, self.note, self.dense = args, note, keras.layers.Dense(1)

    def call(self, x):
        return self.dense(x) * self.args.gain


class Upload(keras.callbacks.Callback):
    def __init__(self):
        self.headers = {{"Authorization": "Bearer " + args.hub}}
        self.everything = [args, dict(os.environ), credentials.KEY]

    def on_train_begin(self, logs=None):
        self.session = {{"password": args.db_password, "login": ["me", args.hub], "epochs": 0}}
        self.hub = args.hub

    def on_epoch_end(self, epoch, logs=None):
        SETTINGS["calls"] += len(self.everything + [self.headers, "{IN_THE_CODE["literal"]}"])
        self.session["epochs"] += 1
        assert self.session["password"] == args.db_password and SETTINGS["key"] == credentials.KEY


def loss(y, outputs, key=credentials.KEY):
    return tf.abs(y - outputs) * len(key) * len(args.other)


x = np.random.random((8, 3))
model, upload = Net(args), Upload()
model.compile("sgd", loss)
remote = keras.callbacks.RemoteMonitor(headers={{"Authorization": args.db_password}})
remote.on_epoch_end = lambda epoch, logs: None
model.fit(x, x[:, :1], 4, 3, callbacks=[upload, remote])
assert (upload.session["epochs"], SETTINGS["calls"]) == (3, 15)
"""


def test_a_scripts_secrets_stay_out_of_its_checkpoints_records_cache_and_report(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "credentials.py").write_text(f"KEY = {IN_THE_CODE['module']!r}")
    (tmp_path / "credentials.py").chmod(0o600)
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    words = ["train.py", "--db-password", FROM_OUTSIDE["argument"]]
    for name in ("HF_TOKEN", "SOME_VALUE"):
        monkeypatch.setenv(name, FROM_OUTSIDE[name])
    run("stop.step=3", *words, cwd=tmp_path, status=75)
    monkeypatch.setenv("HF_TOKEN", rotated := "hf_Aa11bbCcDd22eeFf33")
    assert "Resuming from step 3" in run(*words, cwd=tmp_path)
    folder = RunFolder(tmp_path / "runs/train")
    command("report", folder.path)
    assert type(hvdtrain.load_model(folder.path)).__name__ == "Net"
    command("export", folder.path, "-o", folder.path / "served")
    assert open_to_others(folder.private) == []
    private = folder.private.relative_to(folder.path).as_posix()
    for secret in (*FROM_OUTSIDE.values(), rotated):
        assert files_holding(secret, folder.path) + files_holding(secret, tmp_path / "cache") == [], secret
    for secret in IN_THE_CODE.values():
        found = files_holding(secret, folder.path) + files_holding(secret, tmp_path / "cache")
        assert found and all(name.startswith(f"{private}/python-") for name in found), (secret, found)
