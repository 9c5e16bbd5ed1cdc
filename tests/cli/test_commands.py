import json
import subprocess
import sys

import pytest
import transformers

from podserve.cli.main import run
from podserve.cli.options import Parser, add_settings, read_settings
from podserve.cluster import LLM, SamplingParams
from podserve.config.settings import parse_settings
from support import as_flags, expected, read_lines


def settings_from(*words):
    parser = Parser()
    add_settings(parser)
    return read_settings(parser.parse_args(list(map(str, words))))


def test_flags_take_dashes_or_underscores():
    settings = settings_from("m", "--max_model_len=5", "--max-num_seqs", 3, "--no-enable_prefix_caching")
    assert (settings.max_model_len, settings.max_num_seqs, settings.enable_prefix_caching) == (5, 3, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_settings_file(tmp_path, encoding):
    (tmp_path / "s.yaml").write_text("model: m\r\n\r\nmax-model-len: 5\r\nport: 1\r\nrevision: 2024\r\n", encoding)
    settings = settings_from("--config", tmp_path / "s.yaml", "--port", 2)
    assert (settings.model, settings.max_model_len, settings.port, settings.revision) == ("m", 5, 2, "2024")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_settings_file_is_read_as_people_save_it(tmp_path, encoding, newline):
    lines = ["\ufeff# ñ語🦊", "", "model: modèle  ", "  ", "chat-template: |", "  a", "", "  b", "port: 1"]
    (tmp_path / "s.yaml").write_bytes(newline.join(lines).encode(encoding))
    settings = settings_from("--config", tmp_path / "s.yaml")
    assert (settings.model, settings.chat_template, settings.port) == ("modèle", "a\n\nb\n", 1)


@pytest.mark.parametrize("content", [b"model: caf\xe9", b"model: [", b"- model", b"model m"])
def test_a_bad_settings_file_gets_one_line_with_its_name(tmp_path, content, capsys):
    (tmp_path / "s.yaml").write_bytes(content)
    assert run(["serve", "--config", str(tmp_path / "s.yaml")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "s.yaml" in line


def test_a_vllm_flag_with_no_effect_gets_a_notice(caplog):
    assert settings_from("m", "--disable-log-requests", "--swap-space", 4) == settings_from("m")
    assert "--disable-log-requests has no effect" in caplog.text


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("serve m --max-model-length 5", "Unknown flag --max-model-length. Did you mean --max-model-len?"),
        ("serve m --port 0", "--port: "),
        ("serve m --dtype half", "--dtype"),
        ("serve", "MODEL"),
        ("serve m --config missing.yaml", "Cannot read missing.yaml"),
        ("generate m --input in.jsonl", "--input and --output go together"),
        ("generate m --input missing.jsonl --output out.jsonl", "Cannot open missing.jsonl"),
        ("generate m --input in.jsonl --output out.jsonl --chat", "--chat goes with --prompt"),
        ("generate m --input /dev/null --output missing/out.jsonl", "Cannot write missing/out.jsonl"),
        ("generate m --prompt a --top-p 3", "--top-p: "),
        ("bench step m --users 1 2 --input-len 1 2 3", "1 or 3 values"),
        ("bench step m --users 0", "not a positive"),
        ('bench step m --sampling {"top_p":3}', "top_p"),
    ],
)
def test_a_bad_command_gets_one_line(words, said, capsys):
    assert run(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_generate_prints_an_answer_without_ray(checkpoints, small):
    words = ["generate", str(checkpoints["llama"]), "--prompt", "the cat", "--temperature", "0", "--max-tokens", "9"]
    code = "import sys; from podserve.cli.main import run; sys.exit(run(sys.argv[1:]) or 'ray' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, *words, *as_flags(small)])
    with LLM(checkpoints["llama"], **small) as llm:
        (result,) = llm.generate("the cat", SamplingParams(temperature=0, max_tokens=9))
    assert printed.decode() == result.outputs[0].text + "\n"


def test_generate_answers_a_file_and_reports_bad_lines_by_number(checkpoints, small, tmp_path, capsys):
    case, source, target = expected("llama")[1], tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = [
        {"prompt": case["prompt"], "max_tokens": 4},
        {"messages": [{"role": "user", "content": "hi"}]},
        {"prompt": ""},
    ]
    source.write_text("\r\n".join([*map(json.dumps, bodies), "", "{oops"]), "utf-8-sig")
    words = ["generate", str(checkpoints["llama"]), *as_flags(small | {"input": source, "output": target})]
    assert run([*words, "--temperature", "0", "--max-tokens", "2"]) == 1
    results = {result.pop("line"): result for result in read_lines(target)}
    truth = transformers.AutoTokenizer.from_pretrained(checkpoints["llama"])
    assert results[1]["response"]["choices"][0]["text"] == truth.decode(case["output"][:4], skip_special_tokens=True)
    assert results[2]["response"]["usage"]["completion_tokens"] == 2
    assert (results[3]["error"]["param"], sorted(results)) == ("prompt", [1, 2, 3, 5])
    assert "Line 5: This is not valid JSON" in capsys.readouterr().err
    assert run(words) == 1
    assert len(read_lines(target)) == 4, "earlier results must not be overwritten"


def test_bench_step_prints_its_share_of_the_roofline(checkpoints, small, capsys):
    assert run(["bench", "step", str(checkpoints["llama"]), *as_flags(small | {"input-len": 20, "output-len": 4})]) == 0
    header, *_, row = capsys.readouterr().out.splitlines()
    assert "GB/s" in header and "TFLOP/s" in header
    assert row.split()[:3] == ["1", "20", "4"] and row.strip().endswith("%")


def test_a_key_loses_the_newline_of_its_file(monkeypatch):
    monkeypatch.setenv("PODSERVE_API_KEY", "key\n")
    assert settings_from("m").key == "key"


def test_a_broken_chat_template_stops_start_up(checkpoints):
    with pytest.raises(ValueError, match="--chat-template"):
        LLM(checkpoints["llama"], chat_template="{% for %}")


def from_file(tmp_path, text, *words):
    (tmp_path / "s.yaml").write_text(f"model: m\n{text}")
    return settings_from("--config", tmp_path / "s.yaml", *words)


@pytest.mark.parametrize("typed", ["3.10", "0123456", "1e3", "1_000", "12:30", "no", "2026-01-02", "0x1F"])
def test_text_in_a_settings_file_stays_as_typed(tmp_path, typed):
    lines = [f"{key}: {typed}" for key in ("served-model-name", "revision", "api-key")]
    lines += [f"lora-modules: {{{typed}: a}}", f"speculative-config: {{model: b, revision: {typed} }}"]
    settings = from_file(tmp_path, "\n".join([*lines, "seed: 010", "host-cache-gb: 1e1", "language-model-only: yes"]))
    texts = settings.model_name, settings.revision, *settings.keys, *settings.adapters
    assert {*texts, settings.speculative_config.revision} == {typed}
    assert (settings.seed, settings.host_cache_gb, settings.language_model_only) == (10, 10, True)


def test_a_number_that_another_parser_made_of_a_text_is_refused():
    with pytest.raises(ValueError, match="--served-model-name: This is text, so put it in quotes"):
        parse_settings({"model": "m", "served-model-name": 3.10})


@pytest.mark.parametrize(
    "text",
    [
        "port: 1\nport: 2",
        "max-model-len: 1\nmax_model_len: 2",
        "enable-prefix-caching: true\nno-enable-prefix-caching: true",
        "lora-modules: {a: b, a: c}",
        "quantization: [{weight_qtype: int8, weight_qtype: int4}]",
        """speculative-config: '{"method": "ngram", "method": "ngram"}'""",
    ],
)
def test_a_key_given_twice_is_refused(tmp_path, text):
    with pytest.raises(ValueError, match=r"twice|second time"):
        from_file(tmp_path, text)


def test_a_switch_in_a_settings_file_may_begin_with_no(tmp_path):
    assert not from_file(tmp_path, "no-enable-prefix-caching: true\nno-enforce-eager: true").enable_prefix_caching
    assert from_file(tmp_path, "no-enable-prefix-caching: false").enable_prefix_caching
    assert from_file(tmp_path, "no-enable-prefix-caching: true", "--enable-prefix-caching").enable_prefix_caching


def test_every_api_key_counts(tmp_path):
    assert settings_from("--api-key", "a", "--api-key", "b", "m").keys == ["a", "b"]
    assert from_file(tmp_path, "api-key: [a, b]").keys == ["a", "b"]


def test_origins_are_kept_as_a_browser_sends_them():
    given = "https://Chat.example.com:443/", '["http://localhost:3000"]'
    origins = settings_from("m", "--allowed-origins", *given).allowed_origins
    assert origins == ("https://chat.example.com", "http://localhost:3000")
    with pytest.raises(ValueError, match="is no origin"):
        settings_from("m", "--allowed-origins", "chat.example.com")
