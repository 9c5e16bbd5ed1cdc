"""Moves the residual adds of a step with adapters into the Hopper kernel before them.

Without adapters, cuBLAS adds the residual. With them, XLA would give the add a launch. It cannot precede the
adapter's change either: a residual is large, and once rounded to bfloat16 it would swallow much of that change.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import primitives

from podserve.kernels.lora.hopper_expand import lora_expand
from podserve.kernels.lora.hopper_metadata import Metadata


def fuse_residuals[Result](function: Callable[..., Result], interpret: bool = False) -> Callable[..., Result]:
    def fused(*arguments: Any) -> Result:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewrite(jaxpr, {}, interpret))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return fused


def _rewrite(jaxpr: Any, done: dict[Any, Any], interpret: bool) -> Any:
    """JAX later drops the calls that lose their reader. With `done`, layers that shared a jaxpr still do."""
    if jaxpr in done:
        return done[jaxpr]
    read = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
    readers = Counter(variable for variable in read if not isinstance(variable, core.Literal))
    calls = {call.outvars[0]: call for call in filter(_takes_residual, jaxpr.eqns) if readers[call.outvars[0]] == 1}

    def replace(equation: Any) -> Any:
        if equation.primitive is primitives.jit_p:
            inner = _rewrite(equation.params["jaxpr"], done, interpret)
            if inner is not equation.params["jaxpr"]:
                return equation.replace(params=equation.params | {"jaxpr": inner})
        if equation.primitive is primitives.add_p and len({variable.aval.shape for variable in equation.invars}) == 1:
            for residual, term in equation.invars, reversed(equation.invars):
                if not isinstance(term, core.Literal) and term in calls:
                    return _with_residual(calls[term], residual, equation, interpret)
        return equation

    equations = list(map(replace, jaxpr.eqns))
    is_changed = any(new is not old for new, old in zip(equations, jaxpr.eqns, strict=True))
    done[jaxpr] = jaxpr.replace(eqns=equations) if is_changed else jaxpr
    return done[jaxpr]


def _takes_residual(equation: Any) -> bool:
    """Whether it expands a matrix of one part with no gate. Its shapes then tell all of its static arguments."""
    if equation.primitive is not primitives.jit_p or equation.params["name"] != "lora_expand":
        return False
    y, shrunk, lora_b = (variable.aval.shape for variable in equation.invars[:3])
    return shrunk[-1] == lora_b[-2] and y[-1] == equation.outvars[0].aval.shape[-1]


def _with_residual(call: Any, residual: Any, add: Any, interpret: bool) -> Any:
    def call_kernel(residual: Any, y: Any, shrunk: Any, lora_b: Any, index: Any, *metadata: Any) -> Any:
        return lora_expand(y, shrunk, lora_b, index, Metadata(*metadata), y.shape[-1:], None, interpret, residual)

    types = [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in (residual, *call.invars)]
    (new,) = jax.make_jaxpr(call_kernel)(*types).eqns
    return new.replace(invars=[*call.invars, residual], outvars=add.outvars, source_info=call.source_info)
