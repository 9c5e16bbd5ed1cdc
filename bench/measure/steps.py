"""Compile a model's steps for this host's devices, and print any work on a whole pool and any wait for the host.

It reads only config.json, and allocates no cache. It exits with 1 if it finds more than the known limits.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from podserve.config.errors import SetupError
from podserve.config.parallel import choose_layout
from podserve.config.settings import Settings, parse_settings
from podserve.worker.distributed.device import start_jax, usable_memory


def inspect_steps(
    settings: Settings, names: list[str] | None = None, every_bucket: bool = False, dump: Path | None = None
) -> Iterator[tuple[str, list]]:
    """Each program's name and bucket, with its findings. Under PP, the same devices stand for each stage's."""
    layout = choose_layout(settings)
    count = layout.tp_size * layout.dp_size
    devices = start_jax(settings, count)[:count]
    if len(devices) < count:
        raise SetupError(f"That layout needs {count} devices, and this host has {len(devices)}. Use a smaller one.")

    from podserve.worker.compilation.abstract_stage import build_abstract_stage
    from podserve.worker.compilation.inspection import inspect_program
    from podserve.worker.compilation.options import compiler_options

    memory = usable_memory(devices[0])
    stages = [build_abstract_stage(settings, n, devices=devices, device_bytes=memory) for n in range(layout.pp_size)]
    known = dict.fromkeys(name for stage in stages for name in stage.pools)
    if unknown := set(names or ()) - known.keys():
        raise SetupError(f"There is no program {min(unknown)}. Choose from {', '.join(known)}.")
    for index, stage in enumerate(stages):
        prefix = f"stage {index} " if len(stages) > 1 else ""
        for name, pools in stage.pools.items():
            if names and name not in names:
                continue
            buckets, options = stage.programs[name], compiler_options(name.removeprefix("draft "), stage.mesh)
            for bucket in buckets if every_bucket else sorted({min(buckets), max(buckets)}):
                label, program = f"{prefix}{name} {bucket}", buckets[bucket]().lower().compile(options)
                if dump:
                    dump.mkdir(parents=True, exist_ok=True)
                    (dump / f"{label.replace(' ', '_')}.hlo").write_text(program.as_text() or "")
                yield label, inspect_program(program, pools, stage.mesh.platform)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--settings", type=json.loads, default={}, help='as JSON, such as {"kv_cache_dtype": "fp8"}')
    parser.add_argument("--programs", nargs="+", help="such as backbone or sample; by default, all")
    parser.add_argument("--every-bucket", action="store_true", help="and not only the smallest and the largest")
    parser.add_argument("--dump", type=Path, help="a folder for the compiled programs' HLO")
    arguments = parser.parse_args()
    failed = False
    try:
        settings = parse_settings(arguments.settings | {"model": arguments.model})
        for label, findings in inspect_steps(settings, arguments.programs, arguments.every_bucket, arguments.dump):
            print(f"{label}: {len(findings) or 'nothing'} found", flush=True)
            for finding in findings:
                print(f"  {finding}" + (", a known limit" if finding.is_known else ""))
                failed |= not finding.is_known
    except SetupError as error:
        sys.exit(str(error))
    sys.exit(failed)


if __name__ == "__main__":
    main()
