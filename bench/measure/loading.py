"""Load one PP stage of a checkpoint, and print how far this process's resident memory rose. Linux only."""

import argparse
import json
import math
import re
import time
from pathlib import Path

from podserve.common.checkpoint.checkpoint import Checkpoint
from podserve.config.settings import parse_settings
from podserve.worker.distributed.device import start_jax


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--quantization")
    parser.add_argument("--tensor-parallel-size", "--shards", dest="tp_size", type=int, default=1)
    parser.add_argument("--pipeline-parallel-size", "--stages", dest="pp_size", type=int, default=1)
    parser.add_argument("--stage", type=int, default=0)
    arguments = parser.parse_args()
    settings = parse_settings({"model": arguments.model, "quantization": arguments.quantization})
    devices = start_jax(settings, arguments.tp_size)[: arguments.tp_size]

    import jax
    import jax.numpy as jnp

    from podserve.worker.distributed.mesh import StageMesh, shard_bytes
    from podserve.worker.distributed.stages import split_layers
    from podserve.worker.loader.abstract_model import build_model
    from podserve.worker.loader.loader import Loader, files_needed

    checkpoint, mesh, dtype = Checkpoint(settings), StageMesh(devices), jnp.dtype(arguments.dtype)
    model = build_model(checkpoint)
    parameters = split_layers(model, arguments.pp_size)[arguments.stage].select(model.parameters)
    checkpoint.source.download(list(checkpoint.source.to_download(files_needed(checkpoint, model, parameters))))
    sizes = [math.prod(shape) for parameter in parameters for shape in parameter.tensors().values()]

    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, began = memory("VmRSS"), time.monotonic()
    loaded = Loader(parameters, mesh, dtype, lambda done, total: None).read(checkpoint, model, mesh.platform == "cpu")
    arrays = {id(array): array for array in jax.tree.leaves(loaded.weights)}  # Tied ones count once.
    report = {
        "share": sum(map(shard_bytes, arrays.values())) * len(devices),
        "largest_tensor": max(sizes) * dtype.itemsize,
        "peak_growth": memory("VmHWM") - before,
        "bytes_read": loaded.bytes_read,
        "seconds": round(time.monotonic() - began, 2),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
