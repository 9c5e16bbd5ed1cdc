"""The inspection of steps finds each fault that is planted for it, and nothing in a program that has none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from podserve.worker.compilation.hlo import Module
from podserve.worker.compilation.inspection import Fault, inspect_module, inspect_program

POOL = jax.ShapeDtypeStruct((101, 8, 8), jnp.float32, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))
BLOCKS = jax.ShapeDtypeStruct((3,), jnp.int32)
ROWS = np.ones((101, 8), np.float32)


def update(pool, blocks):
    return pool.at[blocks].set(pool[blocks + 1] * 2)


def faults(step, compiled, platform="gpu", donate=0):
    lowered = jax.jit(step, donate_argnums=donate).lower(POOL, BLOCKS)
    return {finding.fault for finding in inspect_program(lowered.compile() if compiled else lowered, [POOL], platform)}


lowered_and_compiled = pytest.mark.parametrize("compiled", [False, True], ids=["lowered", "compiled"])
SOUND = {
    "a gather and a scatter": update,
    "a view as rows": lambda pool, blocks: update(pool.reshape(-1, 8), blocks).reshape(pool.shape),
    "a slice": lambda pool, blocks: lax.dynamic_update_index_in_dim(pool, pool[blocks[0]] + 1, blocks[1], 0),
    "a loop of fixed length": lambda pool, blocks: lax.fori_loop(0, 9, lambda i, pool: update(pool, blocks + i), pool),
}
WHOLE_POOL = {
    "a transpose": lambda pool, blocks: update(pool.swapaxes(1, 2), blocks),
    "a select": lambda pool, blocks: jnp.where((jnp.arange(len(pool)) == blocks[0])[:, None, None], 0, pool),
    "a conversion": lambda pool, blocks: update(pool.astype(jnp.int32), blocks).astype(pool.dtype),
    "a pad": lambda pool, blocks: update(jnp.pad(pool, ((0, 1), (0, 0), (0, 0))), blocks)[:-1],
    "a sum": lambda pool, blocks: pool.at[blocks].set(pool.sum(axis=0)),
    "a product": lambda pool, blocks: pool.at[blocks].set(jnp.tensordot(jax.nn.one_hot(blocks, len(pool)), pool, 1)),
    "a row of every block": lambda pool, blocks: (update(pool, blocks), pool[:, blocks[0]]),
    "rows of a transpose": lambda pool, blocks: (pool, pool.swapaxes(0, 1)[blocks]),
    "a scatter to every block": lambda pool, blocks: pool.at[:, blocks].set(1),
    "a slice of every block": lambda pool, blocks: lax.dynamic_update_index_in_dim(pool, ROWS, blocks[0], 1),
    "a transpose in a loop": lambda pool, blocks: lax.fori_loop(0, 9, lambda _, pool: update(pool.mT, blocks), pool),
}


@lowered_and_compiled
@pytest.mark.parametrize("name", SOUND)
def test_an_update_in_place_passes(name, compiled):
    assert not faults(SOUND[name], compiled)


@lowered_and_compiled
@pytest.mark.parametrize("name", WHOLE_POOL)
def test_work_on_a_whole_pool_is_found(name, compiled):
    assert Fault.POOL in faults(WHOLE_POOL[name], compiled)


def test_a_copy_that_only_the_compiler_adds_is_found():
    def reads_old_and_new(pool, blocks):
        updated = update(pool, blocks)
        return updated, pool[updated[blocks, 0, 0].astype(int)]

    assert not faults(reads_old_and_new, compiled=False)
    assert faults(reads_old_and_new, compiled=True) == {Fault.POOL}


@lowered_and_compiled
def test_a_pool_that_is_not_donated_or_is_replaced_is_found(compiled):
    assert faults(update, compiled, donate=()) == {Fault.NOT_IN_PLACE}
    assert Fault.NOT_IN_PLACE in faults(lambda pool, blocks: jnp.full_like(pool, pool[blocks[0], 0, 0]), compiled)


def test_a_pool_that_one_branch_replaces_is_found():
    def clears(pool, blocks):
        return lax.cond(blocks[0] > 0, lambda pool: update(pool, blocks), jnp.zeros_like, pool)

    assert faults(clears, compiled=False, platform="tpu") == {Fault.NOT_IN_PLACE}


def after_update(function):
    return lambda pool, blocks: (update(pool, blocks), function(blocks))


def count_to_nine(start, step, other):
    return lax.while_loop(lambda pair: pair[0] < 9, lambda pair: (pair[0] + step(pair[1]), 3 * pair[1]), (start, other))


CONTROL_FLOW = {
    "a loop's end": (Fault.LOOP, lambda x: lax.fori_loop(0, x[0], lambda _, x: x * x, x)),
    "a loop's start": (Fault.LOOP, lambda x: count_to_nine(x[0], lambda other: 1, x[1])),
    "a loop's step": (Fault.LOOP, lambda x: count_to_nine(0, abs, x[1])),
    "a branch": (Fault.BRANCH, lambda x: lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x)),
}


@lowered_and_compiled
@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_what_the_device_decides_is_a_wait_on_a_gpu(name, compiled):
    fault, function = CONTROL_FLOW[name]
    assert faults(after_update(function), compiled) == {fault}
    assert not faults(after_update(function), compiled=False, platform="tpu")


@lowered_and_compiled
def test_a_callback_is_a_wait_anywhere(compiled):
    step = after_update(lambda blocks: jax.pure_callback(abs, BLOCKS, blocks))
    assert faults(step, compiled, "tpu") == {Fault.HOST}


def test_only_the_loop_of_a_known_wait_is_excused():
    _, loop = CONTROL_FLOW["a loop's end"]

    @jax.named_scope("expert passes")
    def passes(x):
        return lax.fori_loop(0, x[1], lambda _, x: loop(x), x)

    findings = inspect_program(jax.jit(lambda x: loop(passes(x))).lower(BLOCKS), [], "gpu")
    assert sorted(finding.is_known for finding in findings) == [False, False, True]


KERNEL_STEP = """HloModule step, is_scheduled=true, input_output_alias={ {}: (0, {}, may-alias) }

ENTRY %main (pool: f32[101,8]) -> f32[101,8] {
  %pool = f32[101,8]{1,0} parameter(0)
  ROOT %call = f32[101,8]{1,0} custom-call(%pool), custom_call_target="TARGET"ALIASING
}
"""


@pytest.mark.parametrize(
    ("target", "aliased", "expected"),
    [
        ("mosaic_gpu_v2", True, []),
        ("tpu_custom_call", True, []),
        ("tpu_custom_call", False, [Fault.NOT_IN_PLACE]),
        ("__cublas$gemm", True, [Fault.POOL]),
    ],
)
def test_only_a_pallas_kernel_that_overwrites_its_pool_is_trusted(target, aliased, expected):
    aliasing = ", output_to_operand_aliasing={{}: (0, {})}" if aliased else ""
    module = Module(KERNEL_STEP.replace("TARGET", target).replace("ALIASING", aliasing))
    assert [finding.fault for finding in inspect_module(module, [(101, 8)], "gpu")] == expected


def planted(*lines):
    """A sound step as a GPU compiles it, with these lines before its kernel."""
    text = KERNEL_STEP.replace("TARGET", "mosaic_gpu_v2")
    text = text.replace("ALIASING", ", output_to_operand_aliasing={{}: (0, {})}")
    return text.replace("  ROOT", "".join(f"  {line}\n" for line in lines) + "  ROOT")


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("%start = (f32[101,8]{0,1}, f32[101,8]{1,0}, u32[]) copy-start(%pool)", Fault.POOL),
        ("%start = (s32[]{:S(5)}, s32[], u32[]) copy-start(%zero)", Fault.HOST),
    ],
)
def test_an_asynchronous_copy_of_a_pool_or_to_the_host_is_found(line, fault):
    module = Module(planted("%zero = s32[] constant(0)", line))
    assert [finding.fault for finding in inspect_module(module, [(101, 8)], "gpu")] == [fault]


@pytest.mark.parametrize("text", ["", KERNEL_STEP[:70], planted("%other = f32[101,8]{1,0} copy<new>(%pool)")])
def test_text_that_cannot_be_read_is_refused(text):
    with pytest.raises(ValueError, match="HLO"):
        Module(text)


def test_a_pool_that_the_program_lacks_is_found():
    findings = inspect_module(Module(planted()), [(101, 8), (101, 8), (7, 8)], "gpu")
    assert [finding.fault for finding in findings] == [Fault.NOT_IN_PLACE] * 2
