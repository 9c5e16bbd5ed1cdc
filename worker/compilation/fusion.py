"""Fuses a token's norms, gates, biases and residuals into the bfloat16 products beside them, for a step on Hopper.

Model files apply these one at a time, and XLA gives nearly each a launch. So this pass finds them in the step's jaxpr,
by the names of their jitted functions, and puts one kernel in the place of the last of each chain. JAX then drops the
others, unless something else reads them.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from podserve.kernels import matmul_hopper
from podserve.kernels.device import Device
from podserve.kernels.hopper import unsupported_device_reason
from podserve.kernels.matmul import matvec, silu_and_mul
from podserve.kernels.moe.hopper_matvec import experts_down, experts_gate_up
from podserve.kernels.norm import rms_norm


class _Chain(NamedTuple):
    """A call of a kernel, with the variables of a jaxpr in the place of arrays."""

    kernel: Callable[..., Any]
    source_info: Any  # the product's, whose scope tells a profile the part of the model
    operands: list[Any]  # the token first, and then the matrix
    gain: Any = None
    addends: tuple[Any, ...] = ()
    eps: float | None = None
    gated: bool = False
    dtype: Any = None

    def keywords(self, *names: str) -> dict[str, Any]:
        """Those of these fields that are set, since each kernel takes only some."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not self._field_defaults[name]}


def supports(device: Device) -> bool:
    return unsupported_device_reason(device) is None


def fuse_matvecs[Result](function: Callable[..., Result], interpret: bool = False) -> Callable[..., Result]:
    def fused(*arguments: Any) -> Result:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_Rewriter(interpret).rewrite(jaxpr))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return fused


class _Rewriter:
    def __init__(self, interpret: bool) -> None:
        self._interpret = interpret
        self._rewritten: dict[Any, Any] = {}  # Layers that shared a jaxpr still do, and are lowered once.

    def rewrite(self, jaxpr: Any) -> Any:
        if jaxpr not in self._rewritten:
            matcher = _Matcher(jaxpr)
            rewritten = [self._replace(equation, matcher) for equation in jaxpr.eqns]
            is_changed = any(new is not old for new, old in zip(rewritten, jaxpr.eqns, strict=True))
            self._rewritten[jaxpr] = jaxpr.replace(eqns=rewritten) if is_changed else jaxpr
        return self._rewritten[jaxpr]

    def _replace(self, equation: Any, matcher: "_Matcher") -> Any:
        chain = matcher.match(equation)
        # XLA is as fast at a product alone.
        if chain and (chain.gain is not None or chain.gated or chain.addends) and _is_supported(chain):
            return self._call_kernel(chain, equation)
        if equation.primitive is primitives.jit_p:
            inner = self.rewrite(equation.params["jaxpr"])
            if inner is not equation.params["jaxpr"]:
                return equation.replace(params=equation.params | {"jaxpr": inner})
        return equation

    def _call_kernel(self, chain: _Chain, last: Any) -> Any:
        def call_kernel(operands: list[Any], fused: dict[str, Any]) -> Any:
            return chain.kernel(
                *operands, **fused, **chain.keywords("eps", "gated", "dtype"), interpret=self._interpret
            )

        variables = chain.operands, chain.keywords("gain", "addends")
        types = jax.tree.map(lambda variable: jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype), variables)
        (call,) = jax.make_jaxpr(call_kernel)(*types).eqns
        return call.replace(invars=jax.tree.leaves(variables), outvars=last.outvars, source_info=chain.source_info)


class _Matcher:
    def __init__(self, jaxpr: Any) -> None:
        self._producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        read = [*jaxpr.outvars, *(variable for equation in jaxpr.eqns for variable in equation.invars)]
        self._readers = Counter(variable for variable in read if not isinstance(variable, core.Literal))

    def match(self, last: Any) -> _Chain | None:
        """The chain that ends in this equation."""
        if _calls(last, matvec) and all(variable.aval.dtype == jnp.bfloat16 for variable in last.invars):
            dtype = last.outvars[0].aval.dtype
            return self._with_norm(_Chain(matmul_hopper.fused_matvec, last.source_info, last.invars, dtype=dtype))
        if _calls(last, experts_gate_up):
            return self._with_norm(_Chain(experts_gate_up, last.source_info, last.invars))
        if _calls(last, experts_down):
            return _Chain(experts_down, last.source_info, last.invars)
        if _calls(last, silu_and_mul):
            chain = self._chain_into(last.invars[0])
            if chain and chain.kernel is matmul_hopper.fused_matvec and not chain.addends:
                return chain._replace(gated=True)
        if last.primitive is primitives.add_p:
            for addend, term in last.invars, reversed(last.invars):
                chain = self._chain_into(term)
                if chain and addend.aval.shape == term.aval.shape and _is_supported(chain):
                    return chain._replace(addends=(*chain.addends, addend))
        return None

    def _chain_into(self, variable: Any) -> _Chain | None:
        """If anything else read the variable, the product would be computed twice."""
        producer = self._producer(variable)
        return self.match(producer) if producer and self._readers[variable] == 1 else None

    def _with_norm(self, chain: _Chain) -> _Chain:
        norm = self._producer(chain.operands[0])
        if not _calls(norm, rms_norm):
            return chain
        hidden, gain, eps = norm.invars
        widening = self._producer(gain)
        if widening is None or widening.primitive is not primitives.convert_element_type_p:
            return chain  # A gain that is computed would take a launch, as the norm does.
        return chain._replace(operands=[hidden, *chain.operands[1:]], gain=widening.invars[0], eps=float(eps.val))

    def _producer(self, variable: Any) -> Any:
        return None if isinstance(variable, core.Literal) else self._producers.get(variable)


def _is_supported(chain: _Chain) -> bool:
    if chain.kernel is not matmul_hopper.fused_matvec:
        return True
    outputs, inputs = chain.operands[1].aval.shape
    follows_norm = chain.gain is not None or chain.gated
    return matmul_hopper.supports(outputs, inputs, hidden_size=inputs if follows_norm else outputs)


def _calls(equation: Any, function: Any) -> bool:
    is_call = equation is not None and equation.primitive is primitives.jit_p
    return is_call and equation.params["name"] == function.__name__
