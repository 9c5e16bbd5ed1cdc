"""What the kernels for NVIDIA Hopper share. A wgmma is one matmul on the tensor cores, by a warpgroup of threads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from podserve.kernels.device import Device

MULTIPROCESSORS = 132
WARPGROUP_THREADS = 128
WGMMA_ROWS = 64
WGMMA = plgpu.Layout.WGMMA

Ref = Any


def unsupported_device_reason(device: Device) -> str | None:
    is_hopper = str(getattr(device, "compute_capability", "")).startswith("9.")
    return None if is_hopper else f"it needs a Hopper GPU, not {device.device_kind}"


def swizzled_smem(shape: tuple[int, ...], dtype: DTypeLike, columns: int = 64) -> Any:
    """Shared memory in tiles of 8 rows and so many columns, as a wgmma reads it without bank conflicts."""
    tiling = plgpu.TilingTransform((8, columns))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(columns * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def interpreter(interpret: bool) -> Any:
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else None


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
        interpret=interpreter(interpret),
        kernel_name=name,
    )
