"""The file of `--output`, which is also all that a run needs to resume.

A result's id says what it came from. A completion stands while its line and the model do, and is never removed.
An error stands only while the whole input, every setting and every file do, since any change may be its cure.

In version 1 of the format, an id is `podserve-` and a digest of the line and the settings. In version 2 it is
`podserve-2-` and such a digest, which for a completion is followed by the parts of its `Origin`. A file may hold both.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from podserve.api.errors import RequestError
from podserve.cluster.offline.batch.input import Line, compression_of, parse_line
from podserve.cluster.offline.batch.origin import Origin, Origins
from podserve.config.errors import SetupError
from podserve.config.settings import Settings

# These change what is generated. The other settings, such as the layout, may change between runs.
OUTPUT_SETTINGS = {"load_format", "dtype", "quantization", "kv_cache_dtype", "seed"}
# Version 1 has these as they were typed. Version 2 has the content of the files that they name.
FILE_SETTINGS = {"model", "revision", "lora_modules", "chat_template", "generation_config"}
ID_PREFIX = "podserve-"
VERSION_2 = "podserve-2-"
TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".parquet"}
OPENING = b'{"id": "' + ID_PREFIX.encode()
# JSON allows these in a string, but some readers end a line at them.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(json.dumps(part, sort_keys=True).encode() + b"\n")
    return digest.hexdigest()[:24]


def output_path(given: str) -> Path:
    if "://" in given and not given.startswith("file://"):
        raise SetupError(f"Results are appended one by one, which {given} does not allow. Give a local --output.")
    path = Path(os.path.expanduser(given.removeprefix("file://")))  # noqa: PTH111 (It never raises.)
    misleading = compression_of(path.name) or path.suffix.lower() in TABLE_SUFFIXES
    if misleading and not os.path.exists(path):  # noqa: PTH110 (One that an earlier run began is resumed.)
        raise SetupError(f"Results are written as plain JSON Lines, not as {path.suffix}. End --output with .jsonl.")
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise SetupError(f"Cannot write {path}: there is no folder {path.parent}. Make it, or choose another --output.")
    return path


class Results:
    def __init__(
        self, path: Path, lines: Mapping[int, str], settings: Settings, defaults: Mapping[str, Any], origins: Origins
    ) -> None:
        self.done: set[int] = set()
        self.failures = 0
        self.unchecked = 0  # completions of version 1, whose files are unknown
        self.line_by_custom_id: dict[str, int] = {}
        self._path = path
        self._lines = lines
        self._files = contextlib.ExitStack()
        chosen = settings.model_dump(mode="json", exclude_defaults=True)
        self._origins = origins
        self._settings_digest = _digest([{name: chosen[name] for name in OUTPUT_SETTINGS & chosen.keys()}, defaults])
        self._settings_digest_v1 = _digest(
            [{name: chosen[name] for name in (OUTPUT_SETTINGS | FILE_SETTINGS) & chosen.keys()}, defaults]
        )
        self._run_digest_v1 = _digest([chosen, defaults, *lines.items()])
        self._run_digest = _digest([self._run_digest_v1, origins.everything])

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with self._files:
            with self._explaining():
                # Unbuffered, so that a result outlives a kill, and a full disk is met only once.
                self._file: IO[bytes] = self._files.enter_context(self._path.open("ab", buffering=0))
                resumable = self._path.is_file()  # and not a pipe
                if resumable:
                    self._lock(self._file, self._path)
                    self._resume()
            yield
            if resumable:
                with self._explaining():
                    os.fsync(self._file.fileno())

    def add(self, number: int, line: Line, outcome: dict[str, Any] | RequestError) -> None:
        if isinstance(outcome, RequestError):
            status, body = outcome.status, outcome.body()
        else:
            status, body = 200, outcome
        result: dict[str, Any] = {"id": self._result_id(number, line, status), "line": number}
        if not line.wrapped:
            result |= {"response": body} if status == 200 else body
        elif line.error:
            error = {"code": "invalid_line", "message": str(line.error)}
            result |= {"custom_id": line.custom_id, "response": None, "error": error}
        else:
            response = {"status_code": status, "request_id": result["id"], "body": body}
            result |= {"custom_id": line.custom_id, "response": response, "error": None}
        data = json.dumps(result, ensure_ascii=False).translate(LINE_BREAKS).encode(errors="backslashreplace")
        with self._explaining():
            self._write(data + b"\n")
        self.done.add(number)
        if status != 200:
            self.failures += 1

    def _result_id(self, number: int, line: Line, status: int) -> str:
        if status == 200:
            return "-".join([VERSION_2 + self._line_digest(number, self._settings_digest), *self._origins.of(line)])
        if status < 500:
            return VERSION_2 + self._line_digest(number, self._run_digest)
        # A failure of ours may not happen again, so it gets an id that no run takes for its own.
        return VERSION_2 + self._line_digest(number, "")

    def _line_digest(self, number: int, basis: str) -> str:
        return _digest([basis, number, self._lines.get(number)])

    def _resume(self) -> None:
        """Nothing is changed until every row has been checked."""
        stale = set()
        index, row = 0, b"\n"  # After the loop, these are of the last row.
        with self._path.open("rb") as rows:
            for index, row in enumerate(rows, 1):
                if row.strip() and not self._keep(index, row):
                    stale.add(index)
        if stale == {index}:  # Cutting it off needs no room on the disk.
            self._file.truncate(self._path.stat().st_size - len(row))
        elif stale:
            self._remove(stale)
        elif not row.endswith(b"\n"):
            self._write(b"\n")

    def _keep(self, index: int, row: bytes) -> bool:
        """Whether the row stands. If so, its line counts as done."""
        try:
            result = json.loads(row)
        except (ValueError, RecursionError):
            if not row.endswith(b"\n") and OPENING.startswith(row[: len(OPENING)]):  # A write was cut short.
                return False
            result = None
        match result:
            case {"id": str(given), "line": int(number)} if given.startswith(ID_PREFIX):
                response = result.get("response")
            case _:
                raise SetupError(
                    f"Line {index} of {self._path} is not a result of podserve generate. Choose another --output."
                )
        failed = not isinstance(response, dict) or response.get("status_code", 200) != 200
        if not failed:
            self._check_completion(number, given)
        elif not self._error_stands(number, given, malformed="custom_id" in result and response is None):
            return False
        self.done.add(number)
        if failed:
            self.failures += 1
        if response and "custom_id" in result:
            self.line_by_custom_id[result["custom_id"]] = number
        return True

    def _check_completion(self, number: int, given: str) -> None:
        if given == ID_PREFIX + self._line_digest(number, self._settings_digest_v1):
            self.unchecked += 1
            return
        found = f"{self._path} has a completion of line {number} from"
        line_digest, *parts = given.removeprefix(VERSION_2).split("-")
        if line_digest != self._line_digest(number, self._settings_digest) or len(parts) != len(Origin._fields):
            raise SetupError(
                f"{found} another input, model or sampling flags. "
                "Run the command as it was, or choose another --output."
            )
        then = Origin(*parts)
        now = self._origins.of(parse_line(self._lines[number]))
        if then != now:
            raise SetupError(f"{found} {then.describe_change(now)}, or choose another --output.")

    def _error_stands(self, number: int, given: str, malformed: bool) -> bool:
        if given == ID_PREFIX + self._line_digest(number, self._run_digest_v1):
            # Version 1 took some lines for malformed that can be read.
            return not malformed or parse_line(self._lines[number]).error is not None
        return given == VERSION_2 + self._line_digest(number, self._run_digest)

    def _remove(self, stale: set[int]) -> None:
        """Remove by way of a copy, so that a kill leaves one whole file or the other. The old one stays locked."""
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        self._file = self._files.enter_context(os.fdopen(descriptor, "ab", buffering=0))
        copy = Path(name)
        try:
            self._lock(self._file, copy)
            with target.open("rb") as rows:
                for index, row in enumerate(rows, 1):
                    if index not in stale:
                        self._write(row.removesuffix(b"\n") + b"\n")
            shutil.copymode(target, copy)
            os.fsync(descriptor)
            copy.replace(target)
        finally:
            copy.unlink(missing_ok=True)

    def _lock(self, file: IO[bytes], path: Path) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return
        raise SetupError(f"Another run is writing {self._path}. Wait for it, or choose another --output.")

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Cannot write {self._path}: {error.strerror}. Mend that, and run the same command to go on."
            raise SetupError(message) from None
