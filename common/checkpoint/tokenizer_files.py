"""The files that a tokenizer is made from, and which of them can be used. It imports no tokenizer's library."""

import importlib.util
import re

from podserve.common.checkpoint.sources import Folder
from podserve.config.errors import SetupError

TEKKEN, TIKTOKEN = "tekken.json", "tiktoken.model"
# A tokenizer needs one of them, and is made from the first that is there.
VOCABULARY_FILES = ["tokenizer.json", TEKKEN, TIKTOKEN, "vocab.json", "tokenizer.model"]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]
KIMI_CLASS = "TikTokenTokenizer"
LFS_POINTER = b"version https://git-lfs"
CONVERT = "Add a tokenizer.json, which transformers' save_pretrained writes."


def vocabulary_file(source: Folder) -> str | None:
    return next((name for name in VOCABULARY_FILES if source.small_file(name).exists()), None)


def custom_class(source: Folder) -> str:
    """`module.Class`, if the tokenizer is code that comes with the checkpoint."""
    auto_map = source.json("tokenizer_config.json").get("auto_map")
    references = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    if not isinstance(references, list):
        references = [references]
    reference = next(filter(None, references), "")
    return str(reference).rpartition("--")[2]  # It may begin with the repository that it was copied from.


def pattern_file(source: Folder) -> str | None:
    """The Python file that holds the split pattern of a `tiktoken.model`. It is read as text, and never run."""
    if vocabulary_file(source) != TIKTOKEN:
        return None
    module = custom_class(source).partition(".")[0]
    return f"{module}.py" if re.fullmatch(r"\w+", module) else None


def has_own_template(source: Folder) -> bool:
    in_own_file = source.small_file("chat_template.jinja").exists()
    return in_own_file or bool(source.json("tokenizer_config.json").get("chat_template"))


def processor_template(source: Folder) -> str | None:
    """The chat template in the files of a multimodal checkpoint's processor."""
    if in_own_file := source.json("chat_template.json").get("chat_template"):
        return in_own_file
    if has_own_template(source) or source.small_file(TEKKEN).exists():  # Then a cache need not hold the other file.
        return None
    return source.json("processor_config.json").get("chat_template")


def check_tokenizer_files(source: Folder) -> None:
    """Fetch them all, and refuse what can be told without loading them."""
    present = [name for name in TOKENIZER_FILES if source.small_file(name).exists()]
    vocabulary = vocabulary_file(source)
    if not vocabulary:
        missing = f"{source.locate('tokenizer.json')} is missing"
        custom = custom_class(source)
        if custom and not custom.endswith(KIMI_CLASS):
            raise SetupError(f"{missing}, and the checkpoint's own class {custom} is never run. {CONVERT}")
        raise SetupError(f"{missing}, and there is no {TEKKEN} or {TIKTOKEN} in its place.")
    for name in present:
        is_read = name in (vocabulary, TEKKEN) or name not in VOCABULARY_FILES
        if is_read and _is_lfs_pointer(source, name):
            raise SetupError(f"{source.locate(name)} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if vocabulary not in ("tokenizer.json", TEKKEN):
        _check_needs_no_code(source, vocabulary)
    # These are fetched only if they are needed.
    processor_template(source)
    if name_of_code := pattern_file(source):
        source.small_file(name_of_code)


def _is_lfs_pointer(source: Folder, name: str) -> bool:
    try:
        with source.small_file(name).open("rb") as file:
            return file.read(len(LFS_POINTER)) == LFS_POINTER
    except OSError as error:
        raise SetupError(f"Cannot read {source.locate(name)}: {error.strerror}.") from None


def _check_needs_no_code(source: Folder, vocabulary: str) -> None:
    """These files hold only the tokens. How text is split into them is up to the tokenizer's class."""
    where, custom = source.locate(vocabulary), custom_class(source)
    if vocabulary == TIKTOKEN:
        named = custom or str(source.json("tokenizer_config.json").get("tokenizer_class") or "")
        if named.rpartition(".")[2] != KIMI_CLASS:
            raise SetupError(
                f"{where} is supported with Kimi's {KIMI_CLASS}, but tokenizer_config.json names "
                f"{named or 'no class'}. A checkpoint's code is never run. {CONVERT}"
            )
    elif custom:
        raise SetupError(f"{where} needs the checkpoint's own class {custom}, and its code is never run. {CONVERT}")
    elif vocabulary == "tokenizer.model" and not importlib.util.find_spec("sentencepiece"):
        raise SetupError(
            f"{where} is the only vocabulary, and needs SentencePiece. Run `pip install sentencepiece`, "
            "or add a tokenizer.json."
        )
