"""The options with which XLA compiles each of a stage's programs."""

from typing import Any

import jax

from podserve.kernels import matmul_cpu
from podserve.kernels.quantized_matmul import xla as quantized_xla
from podserve.kernels.quantized_matmul.base import QuantizedMatrix
from podserve.worker.distributed.mesh import StageMesh

MULTI_STEP = "multi_step_"  # The rest of such a program's name is its sampler's.
WITH_MATMULS = "backbone", "adapted_backbone", "head", "greedy", "verify", "follow", "draft"
# Once weights and caches pass 80% of the card, XLA sees no room for temporaries, and computes values again and again to
# save a few bytes. The cache's size already leaves room for them.
# It would also pad a step of four tokens to eight, in six more launches a layer, which cuBLAS does not need.
GPU_OPTIONS = {"xla_disable_hlo_passes": "rematerialization,cublas-pad-for-gemms"}
# XLA's own products split their sums, which takes a launch, and tuning them takes most of a compile. cuBLAS also adds
# the residual. It reads only whole arrays, so merging two products would copy their matrices in every step.
CUBLAS_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
# One token's kernels do not fill the chip, so those that share no buffer may overlap: a shared expert and the router.
# That has not been tried with collectives.
OVERLAP_OPTIONS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}


def compiler_options(name: str, mesh: StageMesh, weights: Any = ()) -> dict[str, Any] | None:
    is_multi_step = name.startswith(MULTI_STEP)
    if mesh.platform == "gpu":
        matrices = jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, QuantizedMatrix))
        # Only XLA's own products widen a quantized matrix without a copy.
        xla_widens = any(isinstance(matrix, QuantizedMatrix) and matrix.kernel is quantized_xla for matrix in matrices)
        options = GPU_OPTIONS if xla_widens else GPU_OPTIONS | CUBLAS_OPTIONS
        return options | OVERLAP_OPTIONS if is_multi_step and mesh.jax_mesh.size == 1 else options
    has_matmuls = name.startswith((MULTI_STEP, "pick_")) or name in WITH_MATMULS
    return matmul_cpu.COMPILER_OPTIONS if mesh.platform == "cpu" and has_matmuls else None
