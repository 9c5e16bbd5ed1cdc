"""Flags and settings files."""

import pytest

from podserve.cli.main import run
from podserve.cli.options import Parser, add_settings, read_settings
from podserve.config.settings import parse_settings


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


def test_a_key_loses_the_newline_of_its_file(monkeypatch):
    monkeypatch.setenv("PODSERVE_API_KEY", "key\n")
    assert settings_from("m").key == "key"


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
