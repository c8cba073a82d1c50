"""The GPT task's tokens on disk."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hvdtrain.errors import InputError
from hvdtrain.tasks.built_in import tokenizing
from hvdtrain.tasks.built_in.gpt import GPT

pytestmark = pytest.mark.usefixtures("tensorflow")
CONTENT = "é|CCl\n\n b|[NH4+]BrO \n" * 20


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenizing, "_PIECE", 7)
    (tmp_path / "a.txt").write_bytes(CONTENT.replace("\n", "\r\n").encode("utf-8-sig"))
    return [str(tmp_path / "a.txt")]


def targets(task, source):
    rows = source.read(0, len(source))["y"]
    return [
        "".join(task.assets["vocabulary"][token] for token in row if token != tokenizing.PAD) for row in rows
    ]


def read_back(files, **settings):
    task = GPT(context=12, **settings)
    return "".join(targets(task, task.open("train", files)))


@pytest.mark.parametrize("tokenizer", tokenizing.TOKENIZERS)
def test_running_text_comes_back_across_pieces_and_files(files, tokenizer):
    assert read_back(files * 2, tokenizer=tokenizer) == (CONTENT * 2)[1:]


def test_the_holdout_is_the_end_of_the_text_or_its_last_lines(files):
    task = GPT(context=12, holdout=0.25)
    train, valid = task.open("train", files), task.open("valid", [])
    cut = len(CONTENT) * 3 // 4
    assert (
        "".join(targets(task, train)) == CONTENT[1:cut]
        and "".join(targets(task, valid)) == CONTENT[cut + 1 :]
    )
    task = GPT(context=12, holdout=0.12, lines=True, separator="|", tokenizer="smiles")
    assert len(task.open("train", files)) == 35
    assert targets(task, task.open("valid", []))[:2] == ["[NH4+]BrO<end>", "CCl<end>"]


def test_ranks_that_start_together_share_one_file_and_a_changed_text_gets_another(files, tmp_path):
    with ThreadPoolExecutor(4) as ranks:
        assert set(ranks.map(read_back, [files] * 4)) == {CONTENT[1:]}
    assert len(list(tmp_path.glob("cache/tokens/*.tokens"))) == 1
    (tmp_path / "a.txt").write_text(CONTENT[::-1])
    assert read_back(files) == CONTENT[::-1][1:]


def test_a_damaged_or_unwritable_cache_does_no_harm(files, tmp_path, monkeypatch):
    read_back(files)
    (stored,) = tmp_path.glob("cache/tokens/*.tokens")
    os.truncate(stored, 100)
    assert read_back(files) == CONTENT[1:] and stored.stat().st_size > len(CONTENT)
    monkeypatch.setenv("HVDTRAIN_CACHE", files[0])  # Not even root can make a folder in a file.
    assert read_back(files) == CONTENT[1:]


def test_unknown_tokens_are_warned_of_from_the_cache_too(files, tmp_path):
    task = GPT()
    task.open("train", files)
    (tmp_path / "b.txt").write_text("CQ")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"data.valid has tokens outside.*\['Q'\]"):
            task.open("valid", [str(tmp_path / "b.txt")])


def test_bad_text_is_refused_with_its_place(files, tmp_path):
    with pytest.raises(InputError, match="line 3 has 11 tokens"):
        GPT(context=11, lines=True).open("train", files)
    (tmp_path / "a.txt").write_bytes(b"a" * 20_000 + b"\xff")
    with pytest.raises(InputError, match="byte 20,000"):
        read_back(files)


@pytest.mark.parametrize("lines", [False, True])
def test_memory_does_not_grow_with_the_text(files, tmp_path, monkeypatch, lines):
    monkeypatch.setattr(tokenizing, "_PIECE", 4096)
    peaks = []
    for count in (500, 5000):
        (tmp_path / "a.txt").write_text(("word " * 10 + "\n") * count)
        tracemalloc.start()
        GPT(lines=lines).open("train", files).read(0, 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert np.diff(peaks) < 50_000
