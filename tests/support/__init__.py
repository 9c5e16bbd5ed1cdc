"""What tests share: the small checkpoints, and what transformers computes with them."""

import json
import shutil
import socket
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data" / "checkpoints"
FEATURES = DATA / "features"
CHECKPOINTS = sorted(path.parent.name for path in DATA.glob("*/expected.jsonl"))
QUANTIZED = sorted(path.parent.name for path in DATA.glob("quantized/*/expected.jsonl"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 300
TOLERANCE = 1e-3
PODSERVE = [sys.executable, "-m", "podserve.cli"]


def engine_settings(compile_cache):
    return {
        "dtype": "float32",
        "max_num_batched_tokens": 16,
        "max_num_seqs": 4,
        "block_size": 4,
        "num_blocks": 34,
        "compile_cache_dir": str(compile_cache),
    }


def as_flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def expected(name):
    return read_lines(DATA / name / "expected.jsonl")


def copy_checkpoint(name, folder):
    for part in (name, "tokenizer"):
        shutil.copytree(DATA / part, folder, dirs_exist_ok=True)
    return folder


def load_tensors(path):
    """safetensors' own reader for NumPy lacks FP8."""
    types = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "BF16": ml_dtypes.bfloat16, "F32": "f4", "I8": "i1", "U8": "u1"}
    types |= {"I32": "i4", "I64": "i8", "F16": "f2", "BOOL": "?"}
    tensors = sorted(safetensors.deserialize(path.read_bytes()))  # They come in another order in every process.
    return {name: np.frombuffer(raw["data"], types[raw["dtype"]]).reshape(raw["shape"]) for name, raw in tensors}


def edit_json(path, **changes):
    """A value of ... removes its key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, seconds=60):
    """Wait for something that happens in the background. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value
