"""The file of `--output`, which is also all that a run needs to resume.

A result's id is a digest of what it came from. An answer stands while its line and the model do, and is never removed.
An error stands only while the whole input and every setting do, since any change may be its cure.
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

from ..api.errors import RequestError
from ..config.errors import SetupError
from ..config.settings import Settings
from .batch_input import Line

# The other settings, such as the layout, may change between runs.
SHAPE_ANSWERS = {
    *("model", "revision", "load_format", "dtype", "quantization", "kv_cache_dtype"),
    *("lora_modules", "chat_template", "generation_config", "seed"),
}
ID_PREFIX = "podserve-"
OPENING = b'{"id": "' + ID_PREFIX.encode()
# JSON allows these in a string, but some readers end a line at them.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(json.dumps(part, sort_keys=True).encode() + b"\n")
    return digest.hexdigest()[:24]


class Results:
    def __init__(self, path: Path, lines: Mapping[int, str], settings: Settings, defaults: Mapping[str, Any]) -> None:
        self.done: set[int] = set()
        self.failures = 0
        self.owners: dict[str, int] = {}  # the line of each custom_id
        self._path, self._lines, self._files = path, lines, contextlib.ExitStack()
        chosen = settings.model_dump(mode="json", exclude_defaults=True)
        self._recipe = _digest([{name: chosen[name] for name in SHAPE_ANSWERS & chosen.keys()}, defaults])
        self._everything = _digest([chosen, defaults, *lines.items()])

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with self._files:
            with self._explaining():
                # Unbuffered, so that a result outlives a kill, and a full disk is met only once.
                self._file: IO[bytes] = self._files.enter_context(self._path.open("ab", buffering=0))
                if resumable := self._path.is_file():
                    self._lock(self._file, self._path)
                    self._resume()
            yield
            if resumable:
                with self._explaining():
                    os.fsync(self._file.fileno())

    def add(self, number: int, line: Line, outcome: dict[str, Any] | RequestError) -> None:
        status, body = (outcome.status, outcome.body()) if isinstance(outcome, RequestError) else (200, outcome)
        # A failure of ours may not happen again, so it gets an id that no run takes for its own.
        basis = self._recipe if status == 200 else self._everything if status < 500 else ""
        result: dict[str, Any] = {"id": self._id(number, basis), "line": number}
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
        self.failures += status != 200

    def _id(self, number: int, basis: str) -> str:
        return ID_PREFIX + _digest([basis, number, self._lines.get(number)])

    def _resume(self) -> None:
        """Nothing is changed until every row has been checked."""
        stale, index, row = set(), 0, b"\n"
        with self._path.open("rb") as rows:
            for index, row in enumerate(rows, 1):
                if row.strip() and not self._keep(index, row):
                    stale.add(index)
        if stale == {index}:  # This needs no room on the disk.
            self._file.truncate(self._path.stat().st_size - len(row))
        elif stale:
            self._remove(stale)
        elif not row.endswith(b"\n"):
            self._write(b"\n")

    def _keep(self, index: int, row: bytes) -> bool:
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
        if given != self._id(number, self._everything if failed else self._recipe):
            if failed:
                return False
            raise SetupError(
                f"{self._path} has an answer to line {number} from another input, model or sampling flags. "
                "Run the command as it was, or choose another --output."
            )
        self.done.add(number)
        self.failures += failed
        if response and "custom_id" in result:
            self.owners[result["custom_id"]] = number
        return True

    def _remove(self, stale: set[int]) -> None:
        """By way of a copy, so that a kill leaves one whole file or the other. The old one stays locked."""
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        self._file, copy = self._files.enter_context(os.fdopen(descriptor, "ab", buffering=0)), Path(name)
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
            said = f"Cannot write {self._path}: {error.strerror}. Mend that, and run the same command to go on."
            raise SetupError(said) from None
