"""The lists of modules in a `quantization_config`, such as those that it targets and those that it ignores."""

import itertools
import re
from collections.abc import Iterable

from podserve.common.checkpoint.tensor_names import plain_name

TEXT_MODEL_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "backbone.")


class ModuleNames:
    """An entry is a regular expression after `re:`, or else whole words of a name: layers.1 is not layers.10.

    `*` among the words stands for anything, and a dot at either end for nothing. Entries may have the prefix of any
    wrapper, and modules have none.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()  # A list may name every expert, which is too many for a regular expression.
        self._expressions, globs = [], []
        for entry in entries:
            if entry.startswith("re:"):
                self._expressions.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                globs.append(re.escape(plain_name(entry)).replace(r"\*", ".*"))
            else:
                self._names.add(plain_name(entry.strip(".")))
        if globs:
            self._expressions.append(re.compile(rf"(?:.*\.)?(?:{'|'.join(globs)})(?:\.|$)"))

    def __contains__(self, module: str) -> bool:
        for prefix in TEXT_MODEL_PREFIXES:
            if any(expression.match(module.replace("model.", prefix, 1)) for expression in self._expressions):
                return True
        words = module.split(".")
        runs = itertools.combinations(range(len(words) + 1), 2)
        return any(".".join(words[start:stop]) in self._names for start, stop in runs)
