"""No made-up secret reaches a record, a cache, a report or a mail, and no copy is more readable."""

import base64
import http.server
import json
import os
import sys
import threading
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from hvdtrain import InputError, redaction
from hvdtrain.config.yaml_file import read_yaml, to_yaml
from hvdtrain.files import unshare, write_private, write_text
from hvdtrain.runs.ownership.outputs import claim_output
from hvdtrain.runs.result import Result
from hvdtrain.tasks.built_in.token_cache import stored_tokens
from tests.helpers.command_line import command, start_attempt
from tests.helpers.leaks import files_holding, holds, open_to_others
from tests.helpers.reading import open_data, read_all
from tests.runs.test_notifications import mail_server

MARK = "m4d3up"  # Each secret starts with it, so that one search finds any of them.
CODE = """
import os

import keras

import hvdtrain
from credentials import LITERAL


def build(api_key, max_tokens):
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])


class Chatty(hvdtrain.Hook):
    def __init__(self, headers, fails):
        self.headers, self.fails = headers, fails

    def after_step(self, run):
        key, token = run.config.model_args["api_key"], self.headers["Authorization"].split()[1]
        words = f"{key} {token} {os.environ['SERVICE_TOKEN']} {run.config.data.train}"
        run.reporter.note(f"Trying {words}", warning=True)
        run.log({"answer": words})
        if self.fails and run.progress.step == 2:
            raise PermissionError(f"It refused {words}")


class Recorder(hvdtrain.Reporter):
    def __init__(self, headers):
        pass

    def start(self, info):
        self.seen = [info]

    def note(self, text, warning=False):
        getattr(self, "seen", []).append(text)

    row = epoch = note

    def finish(self, result):
        with open(self.seen[0].run_dir / "seen.txt", "a") as file:
            print(self.seen, result, file=file)
"""


@pytest.fixture(autouse=True)
def _usual_umask_and_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(redaction, "_remembered", set())
    before = os.umask(0o022)
    yield
    os.umask(before)


@contextmanager
def web_server(content):
    """Yields an address. It gives the content to those who have the password and a signature."""
    login = "Basic " + base64.b64encode(f"me:{MARK}-in-url".encode()).decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_allowed = self.headers["Authorization"] == login and f"sig={MARK}" in self.path
            first, last = self.headers.get("Range", f"=0-{len(content)}").partition("=")[2].split("-")
            body = content[int(first) : int(last) + 1] if is_allowed else b""
            self.send_response((206 if "Range" in self.headers else 200) if is_allowed else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def write_project(folder, url, mail):
    (folder / "credentials.py").write_text(f"LITERAL = '{MARK}-in-code'\n")
    (folder / "talking.py").write_text(CODE)
    settings = {
        "run_dir": "run",
        "model": "talking.py:build",
        "model_args": {"api_key": f"{MARK}-in-model-args", "max_tokens": 512},
        "loss": "sparse_categorical_crossentropy",
        "data": {"train": url, "valid_fraction": 0.25, "stage": str(folder / "near")},
        "batch_size": 4,
        "steps": 3,
        "reporters": [{"name": "talking.py:Recorder", "headers": [["X-Api-Key", f"{MARK}-of-reporter"]]}],
        "notify": {"mail": mail | {"attach": ["report", "tensorboard"]}, "when": "failure", "timeout": 60},
    }
    (folder / "config.yaml").write_text(to_yaml(settings))
    return folder / "config.yaml"


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow", "own_signals")
def test_a_run_that_is_full_of_secrets_writes_and_sends_none(tmp_path, monkeypatch):
    def chatty(fails):
        hook = f"{tmp_path}/talking.py:Chatty"
        return f"hooks={{name: {hook}, headers: {{Authorization: Bearer {MARK}-of-hook}}, fails: {fails}}}"

    monkeypatch.setenv("SERVICE_TOKEN", f"{MARK}-in-environment")
    monkeypatch.setattr(sys, "orig_argv", ["hvdtrain", chatty(True), "--db-password", f"{MARK} as argument"])
    table = "a,b,y\n" + "".join(f"{row},1,{('cat', 'dog')[row % 2]}\n" for row in range(16))
    run, outputs = tmp_path / "run", tmp_path / "outputs"
    with web_server(table.encode()) as address, mail_server() as (inbox, mail):
        url = f"http://me:{MARK}-in-url@{address}/pets.csv?se=2027&sig={MARK}-in-query"
        config = write_project(tmp_path, url, mail)
        said = command("check", config) + command(
            "check", config, f"data.train={url.replace('sig', 'key')}", status=2
        )
        said += command(config, chatty(True), status=1) + command("status", run)
        assert (
            "It refused (secret) (secret) (secret) http://(secret)@"
            in read_yaml(run / "result.json")["error"]
        )
        assert not files_holding(MARK, run / "tensorboard") and not holds(
            MARK, (run / "result.json").read_bytes()
        )
        said += command(config, chatty(False), f"data.train={url}-renewed", "notify=null")
        for name in ("out.csv", "out.h5"):
            said += command("predict", run, "--data", url, "-o", outputs / name)
        again = command(run / "config.yaml", f"run_dir={tmp_path / 'other'}", status=2)
    assert "model_args.api_key: it holds (secret)" in again

    (message,) = inbox
    assert len(list(message.iter_attachments())) == 2 and not holds(MARK, message.as_bytes())
    assert MARK not in said and "warning: Trying (secret)" in said
    assert "pets.csv?(secret)" in (outputs / "out.csv").read_text()
    assert (
        "'max_tokens': 512" in (run / "seen.txt").read_text()
        and "answer" in (run / "metrics.jsonl").read_text()
    )
    copy_of_code, snapshot = files_holding(MARK, run)
    assert copy_of_code.startswith(".hvdtrain/private.d/python-") and snapshot == "source/credentials.py"
    assert not open_to_others((run / copy_of_code).parent) and not open_to_others(run / "source")
    for folder in (tmp_path / "cache", tmp_path / "near", outputs):
        assert any(folder.iterdir()) and not files_holding(MARK, folder)


def test_a_recorded_address_without_its_secret_asks_for_the_data():
    with pytest.raises(InputError, match=r"data.train: the run recorded .*Give the data again, with --data"):
        open_data(redaction.redacted(f"memory://me:{MARK}@host/a.npy"))


def test_status_and_report_pass_on_no_secret_of_an_earlier_release(project):
    folder = start_attempt(project)
    settings = folder.config() | {"model_args": {"api_key": f"{MARK}-1"}, "note": f"with {MARK}-1"}
    settings["data"]["train"] = f"https://me:{MARK}-2@host/a.npy?sig={MARK}-3"
    folder.config_file.write_text(to_yaml(settings))
    record = json.loads(folder.record_file.read_text())
    record["attempts"][0]["command"] = ["train.py", "--db-password", f"{MARK}-4"]
    folder.record_file.write_text(json.dumps(record))
    error = f"It refused {MARK}-1, {MARK}-2 and {MARK}-4 at https://host/?token={MARK}-5"
    folder.result_file.write_text(json.dumps(Result("failed", 1).to_json() | {"error": error}))
    said = (
        command("status", folder.path)
        + command("status", folder.path, "--json")
        + command("report", folder.path)
    )
    page = (folder.path / "report.html").read_bytes()
    assert "It refused (secret)" in said and MARK not in said
    assert b"api_key: (secret)" in page and not holds(MARK, page)


def test_staged_data_and_caches_are_for_their_owner_alone(tmp_path):
    (tmp_path / "cache/index").mkdir(parents=True)  # An earlier release has left it open.
    x = np.random.default_rng(0).random((3000, 50))
    np.savez_compressed(path := tmp_path / "a.npz", x=x, y=x[:, 0])
    read_all(path, stage=str(tmp_path / "near"))
    stored_tokens([str(path)], [], lambda unknown: [np.arange(9)], 9)
    for folder in ("near/hvdtrain-stage", "cache/index", "cache/tokens"):
        assert any((tmp_path / folder).iterdir())
        assert [path for path in open_to_others(tmp_path / folder) if path.stat().st_size] == []


def test_a_file_that_is_replaced_is_never_more_readable_than_it_was(tmp_path):
    def mode(path):
        return path.stat().st_mode & 0o777

    write_private(path := tmp_path / "a.csv", "one")
    write_text(path, "two")
    (link := tmp_path / "link").symlink_to(path)
    unshare(link)
    assert mode(path) == mode(link) == 0o600 and not link.is_symlink() and link.read_text() == "two"
    path.chmod(0o640)
    with pytest.warns(UserWarning, match="kept as"), claim_output(path).writing() as draft:
        assert mode(draft) == 0o640
        draft.write_text("three")
    write_text(tmp_path / "new", "")
    assert (mode(path), mode(tmp_path / "new")) == (0o640, 0o644)
    write_private(path, b"four")
    assert (mode(path), path.read_text()) == (0o600, "four")


def test_the_search_looks_into_zips_and_base64(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", b"x" + base64.b64encode(f"me:{MARK}-and-more".encode()) * 9)
    (tmp_path / "b").write_bytes(base64.b64encode((tmp_path / "a.zip").read_bytes()))
    (tmp_path / "c").write_text("nothing")
    assert files_holding(MARK, tmp_path) == ["a.zip", "b"]
