"""How each primitive is translated.

A module's `RULES` add nodes to the graph. Its `EXPANSIONS` are JAX functions, which are traced and
translated in the primitive's place.
"""

import functools

from jaxcnn.io.onnx.rules import (
    control,
    elementwise,
    indexing,
    nodes,
    products,
    reductions,
    shaping,
    windows,
)
from jaxcnn.io.onnx.translator import Rule, Translator

RULES: dict[str, Rule] = {
    **{
        name: functools.partial(Translator.expand, expansion=expansion)
        for module in (elementwise, indexing, products, reductions, shaping, windows)
        for name, expansion in module.EXPANSIONS.items()
    },
    **control.RULES,
    **elementwise.RULES,
    **nodes.RULES,
    **products.RULES,
    **shaping.RULES,
}
