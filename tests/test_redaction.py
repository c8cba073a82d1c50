"""Secrets are hidden in every spelling, and settings that define training are not."""

import string
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain import redaction
from hvdtrain.redaction import HIDDEN, known_secrets, redacted, remember_secrets, secrets_in, without_secrets

SECRETS = st.text(string.ascii_letters + string.digits, min_size=24, max_size=30).map("q7W3e9{}".format)
TEXTS = [
    "https://me:@@@host/a.npy",
    "postgresql://me:p@ss@@@db:5432/name",
    "ftp://me:a/?@@@host/a.npy",
    "https://@@@host/repo",
    "zip://*.csv::sftp://me:@@@host/a.zip",
    "https://host/a.npy?part=1&X-Amz-Date=@@&X-Amz-Credential=@@%2F2027&X-Amz-Signature=@@",
    "https://host/a.npy?sv=2022&se=@@&sp=r&sig=@@%3D",
    "https://host/a.npy?AWSAccessKeyId=@@&Expires=@@&Signature=@@",
    "403, message='Forbidden', url='https://host/a.npy?access_token=@@'",
    "https://hooks.slack.com/services/T0/B0/@@",
    "notify.apprise_env=tgram://@@/42",
    "curl -H 'Authorization: Token @@' -u me:@@ host",
    "Cookie: a=1; session=@@",
    "it refused Bearer @@.",
    "Basic @@==",
    "login --db-password @@ --verbose",
    "Server=db;User=me;Password=@@;",
    'KeyError: {"apiKey": "two @@", "n": 1}',
    "os.environ['HF_TOKEN'] = '@@'",
    "hooks=[{name: model.py:Post, token: two @@, n: 1}]",
    "model_args.client_secret: @@",
    "it refused ghp_@@, hf_@@, sk-proj-@@ and eyJ@@.eyJ@@.@@",
    "-----BEGIN RSA PRIVATE KEY-----\n@@\n-----END RSA PRIVATE KEY-----",
]
SHAPES = [
    lambda secret: {"model_args": {"api_key": secret, "OPENAI_KEY": secret, "PGPASSWORD": f"/{secret}"}},
    lambda secret: {"credentials": {"id": secret, "more": [secret]}, "auth": ("me", secret)},
    lambda secret: {"headers": [["X-Api-Key", secret], f"Authorization: {secret}"]},
    lambda secret: [("Authorization", secret), {"name": "X-Auth-Token", "value": secret}],
    lambda secret: ["train.py", "--db-password", f"-{secret}", f"notify.mail.password=two {secret}"],
    lambda secret: ["curl", "-u", f"me:{secret}", f"--token={secret}"],
    lambda secret: {f"https://me:{secret}@host/a": 1, "metrics": [{"name": "m.py:Judge", "token": secret}]},
    *(lambda secret, text=text: {"note": text.replace("@@", secret)} for text in TEXTS),
]
HARMLESS = {
    "model": "/work/secret.py:build",
    "model_args": {
        "max_tokens": 512,
        "tokenizer": "bert-base-uncased",
        "pad_token": "PAD",
        "token": "[MASK]",
        "secret_size": 100,
        "label_key": "species",
        "signature": "serving_default",
        "low_pass": "butterworth",
        "credentials": "~/.config/cloud.json",
        "api_key_file": "key",
        "prompt": "Basic arithmetic for the bearer of bad news",
    },
    "loss": {"name": None, "token": "mse"},
    "data": {
        "train": ["/data/token=abc/part?.parquet", "abfs://box@account/a", "http://host:80/a@2?part=1"],
        "valid": "hf://datasets/me/set@main/a.csv",
        "x": {"token": "ids"},
        "classes": ["cookie", "cake", "password", "name"],
        "tokens": {"split": "words", "vocabulary": 20_000},
    },
    "data.tokens.split": "characters",
    "notify": {"mail": {"password_env": "MAIL_PASSWORD"}},
    "command": ["--no-auth", "--max-tokens", "512", "--tokenizer", "char"],
    "error": "data.train: check the credentials: they may have expired. See credentials.py:login.",
}


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


@settings(max_examples=10)
@given(SECRETS, SECRETS)
def test_a_secret_is_hidden_for_good_and_a_renewed_one_looks_the_same(secret, renewed):
    for shape in SHAPES:
        hidden = redacted(shape(secret), secrets=[])
        assert secret not in repr(hidden) and HIDDEN in repr(hidden)
        assert hidden == redacted(hidden, secrets=[]) == redacted(shape(renewed), secrets=[])
        assert hidden == redacted(shape(secret), secrets=secrets_in(shape(secret)))


PIECES = [*"?&=:@/ ,'\"{}[]()\n-", "://", "token", "password", "sig", "Bearer ", "a1b2c3d4", "secret", HIDDEN]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_hiding_twice_changes_nothing(text):
    once = redacted([text, {"token": text}], secrets=["a1b2c3d4", "secret"])
    assert redacted(once, secrets=["a1b2c3d4", "secret"]) == once


def test_what_defines_training_stays(monkeypatch):
    plain = {"TOKENIZERS_PARALLELISM": "characters", "DB_PASSWORD": "species", "MAX_TOKEN": "20000000"}
    paths = {"GOOGLE_APPLICATION_CREDENTIALS": "/work/secret.py", "PWD": "/data/token=abc"}
    for name, value in (plain | paths).items():
        monkeypatch.setenv(name, value)
    assert not set(known_secrets()) & {*plain.values(), *paths.values()}
    assert redacted(HARMLESS) == HARMLESS
    assert redacted("https://host/a?part=1&sig=x&se=1") == f"https://host/a?part=1&{HIDDEN}"
    assert redacted({"password": 12345678}) == {"password": HIDDEN}


def test_a_known_secret_is_found_where_it_stands_alone(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "made-up/1")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:made-up%402@db/name")
    monkeypatch.setattr(sys, "orig_argv", ["python", "--db-password", "made-up-3"])
    remember_secrets({"headers": {"Authorization": "Bearer made-up-4"}, "credentials": {"zone": "us-east-1"}})
    text = "made-up/1 made-up%2F1 made-up@2 made-up-3 made-up-4 us-east-1"
    assert without_secrets(text) == f"{HIDDEN} " * 5 + "us-east-1"


@pytest.mark.parametrize("piece", ["a", "a1", "A", "://a:", "?a=", "token: ", "key='", "{a: ", "sk-", "eyJ-"])
def test_a_long_text_takes_no_long_time(piece):
    began = time.process_time()
    redacted({"key": piece * 20_000, "text": "/" + piece * 20_000}, secrets=[])
    assert time.process_time() - began < 5
