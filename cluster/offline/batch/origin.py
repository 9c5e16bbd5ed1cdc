"""The files that a batch's completions come from, so that a resumed run can tell if they were replaced.

Output files store these digests, so those of the same files must never change.
"""

from pathlib import Path
from typing import NamedTuple

from podserve.cluster.offline.batch.input import Line
from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.common.checkpoint.fingerprint import digest, digest_file, fingerprint, without_incidentals
from podserve.common.checkpoint.tokenizer_files import TEKKEN, pattern_file, processor_template
from podserve.config.files import read_json
from podserve.config.settings import Settings

DIGITS = 10


class Origin(NamedTuple):
    """Digests of what one completion came from. What its line does not use is empty, and so may change."""

    model: str  # On the hub it is the whole commit, which `--revision` can then name.
    tokenizer: str
    generation_config: str
    chat_template: str
    adapter: str

    def describe_change(self, now: "Origin") -> str:
        """What this came from that `now` does not, and the cure."""
        if self.model != now.model and len(self.model) > DIGITS and len(now.model) > DIGITS:
            return f"commit {self.model}, and MODEL is at {now.model}. Give --revision {self.model}"
        causes = {
            "model": "other weights, or another config.json or vocabulary",
            "tokenizer": "other settings of the tokenizer or the image processor",
            "generation_config": "another generation_config.json",
            "chat_template": "another chat template",
            "adapter": "another adapter",
        }
        changed = [cause for part, cause in causes.items() if getattr(self, part) != getattr(now, part)]
        return f"{' and '.join(changed)}. Put the earlier files back"


class Origins:
    def __init__(self, settings: Settings) -> None:
        checkpoint = Checkpoint(settings)
        self.pinned = checkpoint.pinned  # An engine with these settings loads the commits that are recorded here.
        source = checkpoint.source
        files = fingerprint(checkpoint)
        tokenizer = dict(source.json("tokenizer_config.json"))
        own_template = tokenizer.pop("chat_template", None)
        others = ["special_tokens_map.json", "added_tokens.json", "merges.txt"]
        others += [name for name in (TEKKEN, pattern_file(source)) if name and source.small_file(name).exists()]
        # A commit vouches for these, and a cache need not hold those that nothing reads.
        other_files = [] if source.commit else [digest_file(source.small_file(name)) for name in others]
        processor = checkpoint.processor_config() if checkpoint.vision else {}
        self._adapters = {name: adapter[:DIGITS] for name, adapter in files.adapters.items()}
        self._of_chats = Origin(
            model=source.commit or files.model[:DIGITS],
            tokenizer=digest([tokenizer, other_files, processor])[:DIGITS],
            generation_config=digest(_generation_configs(settings, checkpoint))[:DIGITS],
            chat_template=digest(_template(settings, checkpoint, own_template))[:DIGITS],
            adapter="",
        )
        self.everything = [self._of_chats, self._adapters]

    def of(self, line: Line) -> Origin:
        model = (line.body or {}).get("model")
        return self._of_chats._replace(
            chat_template=self._of_chats.chat_template if line.chat else "",
            adapter=self._adapters.get(model, "") if isinstance(model, str) else "",
        )


def _generation_configs(settings: Settings, checkpoint: Checkpoint) -> list[object]:
    """The checkpoint's own gives end tokens, wherever the sampling defaults come from."""
    own = without_incidentals(checkpoint.generation_config())
    match settings.generation_config:
        case "auto":
            defaults = own
        case "vllm":
            defaults = {}
        case folder:
            defaults = without_incidentals(read_json(Path(folder).expanduser() / "generation_config.json"))
    return [own.get("eos_token_id"), defaults]


def _template(settings: Settings, checkpoint: Checkpoint, in_tokenizer_config: object) -> object:
    if not settings.chat_template:
        files = [digest_file(checkpoint.source.small_file(f"chat_template.{kind}")) for kind in ("jinja", "json")]
        if in_tokenizer_config or any(files):
            return [in_tokenizer_config, *files]
        return processor_template(checkpoint.source)
    try:
        return digest_file(Path(settings.chat_template).expanduser()) or settings.chat_template
    except (OSError, ValueError, RuntimeError):  # It is the template itself, or else the engine will refuse it.
        return settings.chat_template
