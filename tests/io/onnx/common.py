import collections
import tempfile
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime

import jaxcnn as jc
from jaxcnn.core.layer import init_shapes
from jaxcnn.core.paths import flatten_paths, unflatten_paths
from tests.helpers import assert_close, normal, quickly


def weights_for(model, x):
    """Weights and statistics with no zeros or ones, drawn with no compiling."""

    def draw(seed, path, shape):
        values = normal(*shape, seed=seed)
        if len(shape) > 1:
            return values / np.float32(np.prod(shape[:-1]) ** 0.5)
        return 1 + 0.2 * np.tanh(values) if path.endswith(("var", "scale")) else 0.2 * values

    def fill(tree):
        leaves = enumerate(flatten_paths(tree).items())
        return unflatten_paths({path: draw(n, path, leaf.shape) for n, (path, leaf) in leaves})

    return tuple(map(fill, init_shapes(model, x)))


class Exported:
    def __init__(self, model, x, **options):
        self.model, self.weights = model, weights_for(model, x)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            jc.export(path, model, *self.weights, x, **options)
            content = path.read_bytes()
        onnx.checker.check_model(content, full_check=True)
        self.graph = onnx.load_from_string(content).graph
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(content, settings)

    @property
    def operators(self):
        return [node.op_type for node in self.graph.node]

    @property
    def counts(self):
        return collections.Counter(self.operators)

    def __call__(self, x):
        names = [given.name for given in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, jax.tree.leaves(x), strict=True)))

    def ours(self, x):
        def forward(weights, x):
            return jax.tree.leaves(self.model.apply(*weights, x, jc.eval_mode())[0])

        return quickly(forward, self.weights, x)

    def check(self, *inputs):
        for x in inputs:
            got, expected = self(x), self.ours(x)
            assert [y.dtype for y in got] == [y.dtype for y in expected]
            assert_close(got, expected, 1e-4)
        return self
