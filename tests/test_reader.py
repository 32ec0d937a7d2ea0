import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import invoke, write_jsonl

from pipeline.data import reader
from pipeline.data.inputs import anchored, find_inputs
from pipeline.errors import UserError


def read(path, span_bytes=1 << 20):
    texts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "SPAN_BYTES", span_bytes)
        for span in reader.spans_of(find_inputs([str(path)]).files):
            passages = reader.read_span(span)
            if passages.begins:
                texts += passages.texts
            else:
                texts[-1] += passages.texts[0]
    return texts


def names(*inputs):
    return [os.path.relpath(file.path) for file in find_inputs(inputs).files]


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1),
    span_bytes=st.integers(1, 60),
    line_end=st.sampled_from(["\n", "\r\n", "\n \n"]),
    mark=st.sampled_from(["", "\ufeff"]),
    last=st.sampled_from(["", "\n"]),
)
def test_records_are_read_once_however_they_are_saved_and_cut(
    tmp_path_factory, texts, span_bytes, line_end, mark, last
):
    path = tmp_path_factory.getbasetemp() / "records.jsonl"
    lines = [
        json.dumps({"score": float("nan")} | {"text": text} if index % 2 else {"text": text}, ensure_ascii=False)
        for index, text in enumerate(texts)
    ]
    path.write_bytes((mark + line_end.join(lines) + last).encode())
    assert read(path, span_bytes) == texts


@given(
    text=st.text("ab .\né日。తె\u2028", min_size=1, max_size=200), span_bytes=st.integers(4, 30), windows=st.booleans()
)
def test_a_text_file_is_one_document_however_it_is_saved_and_cut(tmp_path_factory, text, span_bytes, windows):
    path = tmp_path_factory.getbasetemp() / "one.txt"
    path.write_bytes(("\ufeff" + text.replace("\n", "\r\n") if windows else text).encode())
    assert read(path, span_bytes) == [text]


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("a.jsonl", b'{"text": "cut', "not JSON"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "0xe9 is not valid UTF-8"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "lone surrogate"),
        ("a.jsonl", b'{"body": "x"}', "its fields: body"),
        ("a.jsonl", b'{"text": 7}', "not a string"),
        ("a.jsonl", b'["x"]', "expected an object"),
        ("a.txt", b"caf\xe9", "0xe9 is not valid UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, name, line, cause):
    (tmp_path / name).write_bytes(b'{"text": "fine and well"}\n' * 30 + line + b"\n")
    with pytest.raises(UserError, match=f"{name}, line 31: .*{cause}"):
        read(tmp_path / name, span_bytes=100)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf16_is_not_taken_for_utf8(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("Some words.", encoding=encoding)
    with pytest.raises(UserError, match="UTF-16"):
        read(tmp_path / "a.txt")


def test_folders_and_globs_give_each_text_file_once_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b.txt", "a/z.JSONL", "a/c [1].txt", "a/picture.png", ".git/x.txt", "code.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, ["some text"])
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert names(".") == ["a/c [1].txt", "a/z.JSONL", "b.txt"]
    assert find_inputs(["."]).left_out == 2
    assert names("b.txt", "*.txt", "a/c [1].txt", "*.py") == ["b.txt", "a/c [1].txt", "code.py"]


def test_our_own_output_is_never_an_input(tmp_path, monkeypatch, corpus):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", ["some text"])
    invoke("run", f"data.train={corpus}", "out=run", "tokenizer.vocab_size=300", "--until", "shard")
    write_jsonl(tmp_path / "run" / "metrics.jsonl", ["not text"])
    assert names(".") == names("**/*.jsonl") == ["a.jsonl"]
    assert not find_inputs(["**"]).shard_folders


def test_an_anchored_glob_works_from_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "odd [name]").mkdir()
    monkeypatch.chdir(tmp_path / "odd [name]")
    write_jsonl(tmp_path / "odd [name]" / "a.jsonl", ["some text"])
    pattern = anchored("*.jsonl")
    monkeypatch.chdir(tmp_path)
    assert names(pattern) == ["odd [name]/a.jsonl"]
