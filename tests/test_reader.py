"""Files as people save them, cut into spans anywhere."""

import csv
import gzip
import io
import json
import lzma
import os
import re

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet
from support import documents, invoke, read_jsonl, write_jsonl

from pipeline.data.reading import reader, streams
from pipeline.data.reading.inputs import anchored, find_inputs
from pipeline.data.reading.model import Reading
from pipeline.errors import UserError

any_texts = st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1)


def read(path, span_bytes=1 << 20, **settings):
    texts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "SPAN_BYTES", span_bytes)
        patch.setattr(streams, "READ_BYTES", max(span_bytes, 16))
        for span in reader.spans_of(find_inputs([str(path)], Reading(**settings)).files):
            for passages in reader.Reader([span]):
                if passages.begins:
                    texts += passages.texts
                else:
                    texts[-1] += passages.texts[0]
    return texts


def names(*inputs):
    return [os.path.relpath(file.path) for file in find_inputs(inputs, Reading()).files]


@given(
    texts=any_texts,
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


@given(
    text=st.text("ab -\n\u2028", min_size=1, max_size=120),
    split=st.sampled_from(["line", "paragraph", "--", "\\n-\\n"]),
    span_bytes=st.integers(1, 30),
    windows=st.booleans(),
)
def test_a_split_file_gives_the_same_documents_however_it_is_cut(tmp_path_factory, text, split, span_bytes, windows):
    path = tmp_path_factory.getbasetemp() / "many.txt"
    path.write_bytes(text.replace("\n", "\r\n" if windows else "\n").encode())
    if split == "line":
        expected = [line for line in text.split("\n") if line.strip(" ")]
    elif split == "paragraph":
        emptied = "\n".join(line if line.strip(" ") else "" for line in text.split("\n"))
        expected = [part.strip("\n") for part in re.split("\n\n+", emptied) if part.strip("\n")]
    else:
        expected = [part.strip("\n") for part in text.split(split.replace("\\n", "\n")) if part.strip()]
    assert read(path, span_bytes, split=split) == expected


@given(texts=any_texts, indent=st.sampled_from([None, 0, 2]), span_bytes=st.integers(1, 60))
def test_a_json_array_is_read_as_json_reads_it(tmp_path_factory, texts, indent, span_bytes):
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps([{"n": 1.5, "text": text} for text in texts], indent=indent, ensure_ascii=False))
    assert read(path, span_bytes) == texts


@given(
    texts=st.lists(st.text('ab ,;"\t\n\u2028é', min_size=1).filter(str.strip) | st.sampled_from(["NA", "null"])),
    form=st.sampled_from([("csv", ","), ("csv", ";"), ("tsv", "\t")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_is_read_as_it_was_written(tmp_path_factory, texts, form, encoding):
    path = tmp_path_factory.getbasetemp() / f"table.{form[0]}"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=form[1]).writerows([("id", "text"), *enumerate(texts)])
    assert read(path, encoding=encoding) == texts


def test_a_space_after_each_comma_is_not_text(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "a, b"\n2, c\n')
    assert read(tmp_path / "a.csv") == ["a, b", "c"]


def specimens():
    texts = documents(4, sentences=1)
    records = [{"text": text, "meta": {"n": [1, 2.5]}} for text in texts]
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    table = "".join(f'1,"{text}"\n' for text in texts).encode()
    found = {"a.jsonl": lines, "a.json": json.dumps(records, indent=1).encode(), "a.txt": "\n\n".join(texts).encode()}
    found |= {"a.csv": b"id,text\n" + table, "a.tsv": b"id\ttext\n" + table.replace(b"1,", b"1\t")}
    found |= {"a.jsonl.gz": gzip.compress(lines, mtime=0), "a.txt.xz": lzma.compress(lines[1:])}
    found["a.json.zst"] = streams.zstd.compress(found["a.json"])
    for name, write in (("a.parquet", parquet.write_table), ("a.arrow", feather.write_feather)):
        write(pa.Table.from_pylist(records), buffer := io.BytesIO())
        found[name] = buffer.getvalue()
    return found


@pytest.mark.parametrize(("name", "whole"), specimens().items(), ids=list(specimens()))
@given(
    edits=st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 9), st.binary(max_size=3)), max_size=4),
    skip_bad=st.booleans(),
    span_bytes=st.integers(20, 2000),
)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path_factory, name, whole, edits, skip_bad, span_bytes):
    data = bytearray(whole)
    for at, length, new in edits:
        data[at % len(whole) : at % len(whole) + length] = new
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(data)
    try:
        assert all(type(text) is str for text in read(path, span_bytes, skip_bad=skip_bad))
    except UserError as error:
        assert edits and name in str(error)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.xz", "a.json.zst", "a.json", "a.parquet", "a.arrow"])
def test_a_file_that_is_cut_off_is_refused_with_its_line(tmp_path, name):
    (tmp_path / name).write_bytes(specimens()[name][:-9])
    with pytest.raises(UserError, match=rf"{name}, (line|row) \d+: "):
        read(tmp_path / name)


def test_bad_records_can_be_listed_and_passed_over(shard, tmp_path, small_pieces):
    lines = [json.dumps({"text": text}) for text in documents(500)]
    lines[3], lines[250], lines[498], lines[499] = "{", '{"text": null}', '{"text": 1}', '{"text": ""}'
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "in" / "picture.png").write_text("")
    shards = shard(tmp_path / "in", "--skip-bad")
    figures = [shards.summary()[name] for name in ("read", "kept", "documents", "dropped", "files_left_out")]
    assert figures == [500, 496, 496, {"bad": 2, "empty": 2}, 1]
    assert [record["line"] for record in read_jsonl(shards.folder / "bad-records.jsonl")] == [4, 499]


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("a.jsonl", b'{"text": "cut', "not valid JSON"),
        ("a.jsonl", b'{"text": "caf\xe9"}', "0xe9 is not valid UTF-8"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "lone surrogate"),
        ("a.jsonl", b'{"body": "x"}', "it has: body"),
        ("a.jsonl", b'{"text": 7}', "not a string"),
        ("a.jsonl", b'["x"]', "expected an object"),
        ("a.jsonl", b"[", "end in .json"),
        ("a.txt", b"caf\xe9", "0xe9 is not valid UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, name, line, cause):
    (tmp_path / name).write_bytes(
        (b"fine and well\n" if name == "a.txt" else b'{"text": "fine"}\n') * 30 + line + b"\n"
    )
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
    assert find_inputs(["."], Reading()).left_out == 2
    assert names("b.txt", "*.txt", "a/c [1].txt", "*.py") == ["b.txt", "a/c [1].txt", "code.py"]


def test_our_own_output_is_never_an_input(tmp_path, monkeypatch, corpus):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", ["some text"])
    invoke("run", f"data.train={corpus}", "out=run", "tokenizer.vocab_size=300", "--until", "shard")
    write_jsonl(tmp_path / "run" / "metrics.jsonl", ["not text"])
    assert names(".") == names("**/*.jsonl") == ["a.jsonl"]
    assert not find_inputs(["**"], Reading()).shard_folders


def test_an_anchored_glob_works_from_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "odd [name]").mkdir()
    monkeypatch.chdir(tmp_path / "odd [name]")
    write_jsonl(tmp_path / "odd [name]" / "a.jsonl", ["some text"])
    pattern = anchored("*.jsonl")
    monkeypatch.chdir(tmp_path)
    assert names(pattern) == ["odd [name]/a.jsonl"]
