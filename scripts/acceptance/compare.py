"""Compare, item by item, what two runs of `lm_eval --log_samples` wrote. Give it their two output folders."""

import json
import sys
from pathlib import Path
from typing import Any

TOLERANCE = 1e-3


def responses(folder: str, task: str) -> list[Any]:
    with max(Path(folder).rglob(f"samples_{task}_*.jsonl")).open(encoding="utf-8") as newest:
        samples = sorted(map(json.loads, newest), key=lambda sample: sample["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


def main() -> None:
    scores, texts = (
        list(zip(*(responses(folder, task) for folder in sys.argv[1:]), strict=True))
        for task in ("podserve_choose", "podserve_write")
    )
    gap = max(abs(float(ours[0]) - float(theirs[0])) for ours, theirs in scores)
    flags, words = sum(ours[1] != theirs[1] for ours, theirs in scores), sum(ours != theirs for ours, theirs in texts)
    print(f"{len(scores)} log-likelihoods differ by {gap:.1e} at most, and {flags} in whether they are greedy.")
    print(f"Of {len(texts)} generated texts, {words} differ.")
    sys.exit(gap > TOLERANCE or flags + words > 0)


if __name__ == "__main__":
    main()
