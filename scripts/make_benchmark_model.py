"""Write a folder with a model's shape and no weights, to serve with `--load-format dummy`.

    python scripts/make_benchmark_model.py FOLDER [SHAPE | CONFIG.json]

SHAPE is one of `podserve bench suite`'s. Default: llama-3.1-8b.
"""

import sys
from pathlib import Path

from podserve.bench.model_folder import write_model_folder
from podserve.bench.suite.shapes import SHAPES
from podserve.config.files import read_json


def main() -> None:
    name = sys.argv[2] if sys.argv[2:] else "llama-3.1-8b"
    write_model_folder(Path(sys.argv[1]), SHAPES[name].config if name in SHAPES else read_json(Path(name)))


if __name__ == "__main__":
    main()
