"""How the small kernels of attention for NVIDIA Hopper are launched."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any


def launch(
    body: Callable[..., None],
    name: str,
    grid: dict[str, int],
    outputs: Any,
    interpret: bool,
    scratch: Sequence[Any] = (),
) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        kernel_name=name,
    )
