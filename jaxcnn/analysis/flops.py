"""Counting the arithmetic in a traced function."""

import functools
import math
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxcnn.kernels import paired
from jaxcnn.kernels.conv import conv_p


def count_flops(jaxpr: Any) -> int:
    """Two for each multiply-add of a matmul or a convolution, by the direct method."""
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: Any) -> int:
    params, name = equation.params, equation.primitive.name
    if equation.primitive is conv_p:
        conv, shape = params["conv"], equation.invars[0].aval.shape
        return 2 * math.prod(shape[: -conv.window.rank - 1]) * conv.multiplications
    if equation.primitive is paired.paired_p:
        plain = jax.make_jaxpr(functools.partial(paired.plainly, **params))
        return count_flops(plain(*(operand.aval for operand in equation.invars)))
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * depth * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        outputs = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * kernel.size // outputs * equation.outvars[0].aval.size
    inner = [count_flops(jaxpr) for jaxpr in jaxprs_in_params(params)]
    return max(inner, default=0) * (params["length"] if name == "scan" else 1)
