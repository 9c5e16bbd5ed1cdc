"""The forms in which people bring a batch, and the places that they name for its results."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import zipfile

import fsspec
import pytest
from openai.types.chat import ChatCompletion

from support.batch_jobs import HELLO, bodies, body, job_fixture  # noqa: F401

LINES = "".join(json.dumps(request) + "\n" for request in bodies(3))
ANTHROPIC = [{"custom_id": name, "params": HELLO | {"model": "any"}} for name in "ab"]


def test_a_custom_id_may_stand_beside_the_body(job):
    job.write([{"custom_id": "a", **HELLO}, {"custom_id": "b", **body(2)}, {"custom_id": "c", "body": HELLO}])
    assert job.run() == 0
    replies = {result["custom_id"]: result["response"]["body"] for result in job.results().values()}
    assert ChatCompletion.model_validate(replies["a"]).choices and ChatCompletion.model_validate(replies["c"]).choices
    assert replies["b"]["usage"]["completion_tokens"] == 6


@pytest.mark.parametrize(("ending", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read(job, ending, library):
    job.source = job.source.with_name(f"in[1].jsonl.{ending}")
    job.source.write_bytes(library.compress(LINES.encode("utf-8-sig")))
    assert job.run() == 0
    job.check(3)


def test_a_file_in_a_bucket_is_read(job, tmp_path):
    job.source = f"memory://{tmp_path.name}/in.jsonl.gz"
    with fsspec.open(job.source, "wb") as file:
        file.write(gzip.compress(LINES.encode()))
    assert job.run() == 0
    job.check(3)


def test_a_pipe_is_read(job):
    reader, writer = os.pipe()
    os.write(writer, LINES.encode())
    os.close(writer)
    job.source = f"/dev/fd/{reader}"
    assert job.run() == 0
    os.close(reader)
    job.check(3)


DOCUMENTS = {
    "an array": json.dumps(bodies(3)),
    "an indented array": json.dumps(bodies(3), indent=2),
    "an element a line": "[\n" + ",\n".join(LINES.splitlines()) + "\n]\n",
    "indented objects": "\n".join(json.dumps(request, indent=2) for request in bodies(3)),
    "a list of requests": json.dumps({"requests": bodies(3)}),
}


@pytest.mark.parametrize("form", DOCUMENTS)
def test_each_request_of_a_json_document_counts_as_a_line(job, form):
    job.source.write_text(DOCUMENTS[form], "utf-8-sig")
    assert job.run() == 0
    job.check(3)


@pytest.mark.parametrize("first", ["{", "[1, 2]", '[{"role": ', "prompts"])
def test_a_bad_first_line_spoils_no_other(job, first):
    job.write([first, body(2), body(3)])
    assert job.run() == 1
    assert {number: "error" in result for number, result in job.results().items()} == {1: True, 2: False, 3: False}


def as_csv():
    text = io.StringIO()
    csv.writer(text).writerows([["custom_id", "body"], ["a", json.dumps(HELLO)], ["b", json.dumps(HELLO)]])
    return text.getvalue().encode()


def as_zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", LINES)
        archive.writestr("b.jsonl", LINES)
    return data.getvalue()


UNREADABLE = {
    "table.csv": (as_csv(), "is not JSON Lines: it begins with 'custom_id,body"),
    "binary.parquet": (b"PAR1" + random.Random(0).randbytes(200_000), "is not JSON Lines"),
    "compressed.jsonl": (gzip.compress(LINES.encode(), mtime=0), "A compressed file needs its ending"),
    "short.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "ended before the end-of-stream marker"),
    "two.zip": (as_zip(), "is an archive"),
    "short.json": (DOCUMENTS["an indented array"][:-3].encode(), "is not valid JSON"),
    "anthropic.json": (json.dumps({"requests": ANTHROPIC}, indent=2).encode(), "Anthropic's batch format"),
    "anthropic.jsonl": ("\n".join(map(json.dumps, ANTHROPIC)).encode(), "Anthropic's batch format"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_of_another_kind_gets_one_message_and_no_output(job, name, capsys):
    content, cause = UNREADABLE[name]
    job.source = job.source.with_name(name)
    job.source.write_bytes(content)
    assert job.run() == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert name in said and cause in said and not job.target.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"input": "memory://nowhere/in.jsonl"}, "Cannot open memory://nowhere/in.jsonl: No such file"),
        ({"input": "sg://bucket/in.jsonl"}, "Cannot open sg://bucket/in.jsonl: Protocol not known"),
        ({"output": "memory://bucket/out.jsonl"}, "Give a local --output"),
        ({"output": "out.jsonl.gz"}, "plain JSON Lines, not as .gz"),
        ({"output": "out.csv"}, "plain JSON Lines, not as .csv"),
    ],
)
def test_a_place_that_cannot_be_used_gets_one_message(job, flags, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job.write(bodies(1))
    assert job.run(**flags) == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert cause in said and list(tmp_path.iterdir()) == [job.source]
