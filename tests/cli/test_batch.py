"""`podserve generate --input`, over simulated workers whose tokens depend on the whole prompt and the seed."""

import codecs
import json
import random
import resource
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from podserve.cluster.offline import engine as local
from support import PODSERVE, as_flags, eventually, expected
from support.batch_jobs import HELLO, Job, bodies, body, job_fixture, wrapped  # noqa: F401
from support.simulated_worker import POISON


def test_batch_lines_get_openais_shape(job):
    job.write(
        [
            "{oops",
            wrapped("a", HELLO),
            wrapped("b", body(1)),
            wrapped("a", body(2)),
            wrapped("c", HELLO, url="/v1/embeddings"),
            wrapped("d", HELLO, method="GET"),
            wrapped(7, HELLO),
            wrapped("e", HELLO | {"top_p": 3}),
            wrapped("f", HELLO | {"model": "other"}),
            wrapped("g", HELLO, url="/v1/completions"),
        ]
    )
    assert job.run() == 1
    results = [result for _, result in sorted(job.results().items())]
    assert all(set(result) == {"id", "line", "custom_id", "response", "error"} for result in results)
    assert [result["custom_id"] for result in results] == [None, *"abacd", None, *"efg"]
    assert len({result["id"] for result in results}) == 10
    responses = [result["response"] for result in results if not result["error"]]
    assert all(set(response) == {"status_code", "request_id", "body"} for response in responses)
    assert [response["status_code"] for response in responses] == [200, 200, 400, 404, 400]
    ChatCompletion.model_validate(responses[0]["body"])
    assert Completion.model_validate(responses[1]["body"]).usage.completion_tokens == 6
    assert responses[2]["body"]["error"]["param"] == "top_p"
    errors = [result["error"] for result in results if not result["response"]]
    assert [error["message"].split(":")[0] for error in errors[1:]] == ["custom_id", "url", "method", "custom_id"]
    assert errors[1] == {"code": "invalid_line", "message": "custom_id: Line 2 has the same one."}


def test_bad_lines_are_reported_by_number_and_the_rest_still_run(job, capsys):
    good = json.dumps(body(1)).encode()
    lines = [good, b"", b"{oops", b'{"prompt": "caf\xe9"}', b"[]", b"{}", b'{"prompt": "\\ud800"}', b"[" * 9999, good]
    job.source.write_bytes(b"\n".join(lines))
    assert job.run() == 1
    results, said = job.results(), capsys.readouterr().err
    assert {number: set(result) - {"id", "line"} for number, result in results.items()} == {
        number: {"response" if number in (1, 9) else "error"} for number in (1, *range(3, 10))
    }
    assert all(f"Line {number}: {results[number]['error']['message']}" in said for number in range(3, 9))
    assert "UTF-8" in results[4]["error"]["message"] and "2 succeeded and 6 failed" in said


@pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\r"),
        (b"", "utf-16-le", "\n"),
    ],
)
def test_a_file_is_read_as_people_save_it(job, mark, encoding, newline):
    text = "ñ\u2028語\x85🦊\u2029\u0a0a"
    line = json.dumps({"prompt": text, "echo": True, "max_tokens": 0}, ensure_ascii=False)
    job.source.write_bytes(mark + newline.join(["", line, " \t", "\ufeff" + line, "", ""]).encode(encoding))
    assert job.run() == 0
    assert {number: result["response"]["choices"][0]["text"] for number, result in job.results().items()} == {
        2: text,
        4: text,
    }
    job.write(["", line, "", line])
    assert job.run() == 0 and len(job.world.executors) == 1, "saved another way, it is the same input"


def test_broken_utf_16_spoils_only_its_line(job):
    lines = ['{"prompt": "\ud83e"}', json.dumps(body(2)), "{"]
    job.source.write_bytes("\n".join(lines).encode("utf-16", "surrogatepass")[:-1])
    assert job.run() == 1
    assert {number: "error" in result for number, result in job.results().items()} == {1: True, 2: False, 3: True}


def test_flags_are_defaults_and_null_means_absent(job):
    plain = {"prompt": "a", "ignore_eos": True}
    job.write([plain, plain | {"max_tokens": None, "messages": None, "stream": True}, plain | {"max_tokens": 1}])
    assert job.run(max_tokens=3) == 0
    assert [result["response"]["usage"]["completion_tokens"] for _, result in sorted(job.results().items())] == [
        3,
        3,
        1,
    ]


def test_a_run_that_is_cut_at_any_byte_resumes(job):
    job.write(bodies(8))
    assert job.run() == 0
    whole = job.target.read_bytes()
    end = whole.index(b"\n")
    for cut in (1, 12, end - 1, end, end + 1, end + 2, *random.Random(0).sample(range(len(whole)), 3)):
        job.target.write_bytes(whole[:cut])
        assert job.run() == 0
        job.check(8)
        assert job.target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut + 1) + 1]), "a line was redone"


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (lambda executor: setattr(executor, "fault", ConnectionError("The worker failed.")), 1),
        (lambda executor: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT), 130),
    ],
    ids=["a dead worker", "Ctrl-C"],
)
def test_an_interrupted_run_resumes(job, fault, code, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    job.write(bodies(40))
    job.once_there_are(5, fault)
    assert job.run(max_queued_requests=8) == code
    early = job.target.read_bytes()
    assert 5 <= len(job.results()) < 40 and b"error" not in early
    assert job.run() == 0
    job.check(40)
    assert job.target.read_bytes().startswith(early)


def test_a_run_that_filled_the_disk_resumes(job, capsys):
    job.write(bodies(20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        code = job.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, job.target.stat().st_size) == (1, 2000) and "Cannot write" in capsys.readouterr().err
    assert job.run() == 0
    job.check(20)


def test_a_finished_run_loads_no_model_and_changes_nothing(job):
    job.write([body(1), "{oops", {"prompt": ""}])
    assert job.run() == 1
    before = job.target.read_bytes()
    assert job.run() == 1
    assert (job.target.read_bytes(), len(job.world.executors)) == (before, 1)


def test_mended_and_added_lines_run_and_completions_stay(job, tmp_path):
    job.target.symlink_to(real := tmp_path / "real.jsonl")
    job.write(["{oops", body(2), {"prompt": ""}])
    assert job.run() == 1
    real.chmod(0o640)
    kept = job.results()[2]
    job.write(bodies(5))
    assert job.run() == 0
    job.check(5)
    assert job.results()[2] == kept and job.target.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl", "real.jsonl"]


def test_a_line_is_tried_again_when_a_setting_may_cure_it(job):
    job.write([body(1), body(2) | {"model": "other"}])
    assert job.run() == 1
    assert job.run(served_model_name="other") == 0
    job.check(2)


def test_a_line_that_the_server_failed_is_tried_again(job):
    job.write([body(1) | {"prompt": [POISON]}, body(2)])
    assert (job.run(), job.run(), len(job.world.executors)) == (1, 1, 2)
    assert job.results()[1]["error"]["type"] == "server_error" and "response" in job.results()[2]


def test_a_custom_id_of_an_earlier_run_is_not_used_twice(job):
    job.write(["{oops", wrapped("a", HELLO)])
    job.run()
    job.write([wrapped("a", body(1)), wrapped("a", HELLO)])
    assert job.run() == 1
    assert "Line 2 has the same" in job.results()[1]["error"]["message"]


def test_a_seed_gives_each_line_its_own_draws_across_a_resume(job):
    def completions():
        assert job.run(seed=1, max_tokens=20) == 0
        return {
            number: tuple(result["response"]["choices"][0]["token_ids"]) for number, result in job.results().items()
        }

    job.write([{"prompt": "a", "ignore_eos": True, "return_token_ids": True}] * 4)
    first = completions()
    job.target.write_bytes(b"".join(job.target.read_bytes().splitlines(keepends=True)[:2]))
    assert completions() == first and len(set(first.values())) == 4


def test_completions_from_another_input_or_model_are_never_mixed_in(job, checkpoints, capsys):
    job.write([*bodies(3), "{oops"])
    job.run()
    job.target.write_bytes(before := job.target.read_bytes() + b'{"id": "pod')
    for flags in ({"temperature": 0}, {"seed": 2}, {"quantization": "int8"}):
        assert job.run(**flags) == 1
    for lines in (bodies(2), [body(1), body(9), body(3)], ["", *bodies(3)]):
        job.write(lines)
        assert job.run() == 1
    job.write(bodies(3))
    job.model = checkpoints["qwen2"]
    assert job.run() == 1
    said = capsys.readouterr().err
    assert said.count("from another input, model or sampling flags") == 6 and "from other weights" in said
    assert job.target.read_bytes() == before


@pytest.mark.parametrize(
    "content", [b"notes", b"\xff\x00\n", b'{"id": "batch_req_1", "line": 1}', b'{"prompt": "a"}\n', b'{"id": "pod\n']
)
def test_a_file_that_is_not_ours_is_left_alone(job, content, capsys):
    job.write(bodies(1))
    job.target.write_bytes(content)
    assert job.run() == 1
    assert job.target.read_bytes() == content and "is not a result of podserve" in capsys.readouterr().err


def test_the_input_is_never_the_output(job, capsys):
    job.source.write_text("{")
    job.target.hardlink_to(job.source)
    assert job.run() == 1
    assert job.source.read_text() == "{" and "the same file" in capsys.readouterr().err


@pytest.mark.parametrize("earlier", [[], ["{oops", "{oops"]], ids=["a new file", "one that is copied"])
def test_a_second_run_on_one_output_is_refused(job, earlier, capsys):
    job.write(earlier)
    job.run()
    job.write(bodies(3))
    job.world.can_start = False
    with ThreadPoolExecutor() as threads:
        first = threads.submit(job.run)
        eventually(lambda: job.world.executors)
        second = threads.submit(job.run)
        eventually(lambda: second.done() or len(job.world.executors) > 1)
        job.world.can_start = True
    assert (first.result(), second.result()) == (0, 1) and "Another run" in capsys.readouterr().err
    job.check(3)


def test_only_a_few_lines_are_live_at_once(job, monkeypatch):
    def respond(*arguments):
        live.append(len(live) + 1 - job.target.read_bytes().count(b"\n"))
        return really_respond(*arguments)

    live, really_respond = [], local.LocalEngine.respond
    monkeypatch.setattr(local.LocalEngine, "respond", respond)
    job.write(bodies(60))
    assert job.run(max_queued_requests=7) == 0
    job.check(60)
    assert max(live) == 7


@pytest.mark.full
def test_a_killed_run_resumes_with_what_transformers_computes(checkpoints, small, tmp_path):
    job, cases = Job(checkpoints["llama"], tmp_path), expected("llama")[1:3] * 150
    job.write({"prompt": case["prompt"], "ignore_eos": True, "return_token_ids": True} for case in cases)
    flags = small | {"input": job.source, "output": job.target, "temperature": 0, "max_tokens": 12}
    command = [*PODSERVE, "generate", str(job.model), *as_flags(flags)]
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: job.target.exists() and b"\n" in job.target.read_bytes(), seconds=400)
        finally:
            process.kill()
    early = job.target.read_bytes().rpartition(b"\n")[0]
    assert early.count(b"\n") < len(cases) - 1
    subprocess.run(command, check=True)
    tokens = {number: result["response"]["choices"][0]["token_ids"] for number, result in job.results().items()}
    assert tokens == {number: case["output"][:12] for number, case in enumerate(cases, 1)}
    assert job.target.read_bytes().startswith(early)
