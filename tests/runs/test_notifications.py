"""Mail through a real local SMTP server, and Apprise through a local web server."""

import email
import email.policy
import http.server
import socket
import ssl
import threading
import time
from contextlib import contextmanager

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from hvdtrain.config.settings import MailConfig, NotifyConfig
from hvdtrain.runs.report.mail import send_mail
from hvdtrain.runs.report.notifier import Notifier
from hvdtrain.runs.reporter import RunInfo
from hvdtrain.runs.result import Result
from tests.helpers.toy import train
from tests.train.scenarios import EachStep

PASSWORD = "correct horse battery"


class Inbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@contextmanager
def mail_server(**options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    controller = Controller(inbox := Inbox(), "127.0.0.1", port, **options)
    controller.start()
    try:
        yield inbox, {"to": "user@example.org", "host": "127.0.0.1", "port": port, "security": "none"}
    finally:
        controller.stop()


@pytest.fixture
def certificate(tmp_path):
    """A server's TLS context, and the file of its authority."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context, str(tmp_path / "ca.pem")


def attached(message):
    return [part.get_filename() for part in message.iter_attachments()]


@pytest.mark.parametrize(("security", "option"), [("starttls", "tls_context"), ("tls", "ssl_context")])
def test_certificates_are_verified(certificate, security, option):
    with mail_server(**{option: certificate[0]}) as (inbox, mail):
        mail["security"] = security
        with pytest.raises(ssl.SSLCertVerificationError):
            send_mail(MailConfig(**mail), "subject", "body", {}, 5)
        send_mail(MailConfig(**mail, ca_file=certificate[1]), "two\r\nBcc: other@example.org", "body", {}, 5)
    assert [(message["Subject"], message["Bcc"]) for message in inbox] == [
        ("two Bcc: other@example.org", None)
    ]


def test_a_mail_that_is_too_large_is_sent_again_without_attachments():
    with mail_server(data_size_limit=5000) as (inbox, mail):
        send_mail(MailConfig(**mail), "subject", "body", {"report.html": bytes(50_000)}, 5)
    (message,) = inbox
    assert not attached(message) and "refused" in message.get_content()


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_a_run_mails_its_events_and_never_writes_the_password(project, certificate, monkeypatch):
    def check(server, session, envelope, mechanism, login):
        return AuthResult(success=login.password == PASSWORD.encode())

    monkeypatch.setenv("HVDTRAIN_MAIL_PASSWORD", PASSWORD)
    with mail_server(tls_context=certificate[0], authenticator=check, auth_required=True) as (inbox, mail):
        mail |= {
            "security": "starttls",
            "user": "me",
            "ca_file": certificate[1],
            "attach": [],
        }
        notify = {"mail": mail, "every": 15, "when": ["stop", "failure", "finish", "test"], "timeout": 60}
        train(project, notify=notify, stop__step=3)
        with pytest.raises(ZeroDivisionError):
            train(
                project,
                notify=notify,
                checkpoint__every=16,
                hooks=[EachStep(lambda run: 1 / (run.progress.step - 17))],
            )
        mail["attach"] = ["report", "tensorboard"]  # Only now, since drawing a report takes seconds.
        train(project, notify=notify, data__test=str(project.parent / "valid"))
    events = [
        "interrupted at step 3",
        "at step 15 of 20",
        "failed at step 17",
        "tested at step 20 of 20",
        "finished at step 20",
    ]
    assert [message["Subject"] for message in inbox] == [f"hvdtrain: run {event}" for event in events]
    assert attached(inbox[-1]) == ["report.html", "tensorboard.zip"]
    assert "valid_loss" in inbox[-1].get_body().get_content()
    assert not any(
        PASSWORD.encode() in path.read_bytes() for path in project.parent.rglob("*") if path.is_file()
    )


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_a_hanging_server_neither_stalls_nor_fails_a_run(project, capsys):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mail = {"to": "user@example.org", "host": "127.0.0.1", "port": mute.getsockname()[1], "attach": []}
        times = EachStep(lambda run: time.monotonic())
        found = train(project, notify={"mail": mail, "every": 1, "timeout": 1}, hooks=[times])
    assert found["status"] == "finished" and "Gave up on the last notification" in capsys.readouterr().err
    assert times.found[-1] - times.found[0] < 19 / 2, "the steps waited for the server"


@pytest.mark.slow
def test_apprise_reaches_a_service(tmp_path, monkeypatch):
    posted = []

    class Service(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("SERVICES", f"json://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        notifier = Notifier(NotifyConfig(apprise_env="SERVICES"), pytest.fail)
        notifier.start(RunInfo(tmp_path / "run", {}, 0, 2, 1, 1, "single", ""))
        notifier.finish(Result("finished", 2).to_json())
    assert b"run finished at step 2" in posted[0]
