"""A model as an ONNX graph, translated from its traced program.

`tracing` traces it with free sizes. `program` inlines its calls and works out its constants.
`idioms` and `folding` join steps that ONNX has one operator for. `translator` gives each step to
its rule, and `model` puts the file together.
"""
