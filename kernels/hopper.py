"""What the kernels for NVIDIA Hopper share."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from podserve.kernels.device import Device

ROWS = 64  # the height of one wgmma
WGMMA = plgpu.Layout.WGMMA
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]

Ref = Any


def unsupported_device_reason(device: Device) -> str | None:
    is_hopper = str(getattr(device, "compute_capability", "")).startswith("9.")
    return None if is_hopper else f"it needs a Hopper GPU, not {device.device_kind}"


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
