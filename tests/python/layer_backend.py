"""A backend that runs only whole layers, with torch's kernels."""

import pickle
import time

import depute
import torch
import torch.nn.functional as F
from depute import Pattern, kit


class Layers(depute.Backend):
    name = "layers"

    def patterns(self):
        product = Pattern.op("aten.conv2d.default", Pattern.any(), Pattern.constant())
        return [product.when(lambda node: node.results[0].dtype == "float32").optionally_then("aten.relu")]

    def supports(self, node):
        raise depute.Declined("it is in no layer")

    def supports_match(self, nodes):
        if not all(value.is_weight for value in nodes[0].inputs[1:]):
            raise depute.Declined("its bias varies")
        if abs(nodes[0].args["weight"].array()).max() > 100:
            raise depute.Declined("its weights are too large")

    def run_passes(self, graph, options):
        return kit.fold_batch_norms(graph)

    def compile(self, region, options):
        steps = []
        for layer in region.nodes.fused_layers():
            bias = layer.bias if options.get("fault") != layer.op.name else layer.bias + 1
            sizes = [layer.op.args[name] for name in ("stride", "padding", "dilation", "groups")]
            steps.append((layer, layer.weight.array(), bias, sizes))
        if sum(len(layer.nodes) for layer, *_ in steps) != len(region.nodes):
            raise ValueError("an op is in no layer")
        return pickle.dumps((steps, region.inputs, region.outputs))

    def load(self, blob):
        return Stream(*pickle.loads(blob))


class Stream:
    def __init__(self, steps, inputs, outputs):
        self.steps, self.inputs, self.outputs, self.seconds = steps, inputs, outputs, {}

    def __call__(self, arrays):
        values = {value.name: torch.from_numpy(array) for value, array in zip(self.inputs, arrays)}
        for layer, weight, bias, sizes in self.steps:
            start = time.perf_counter()
            result = F.conv2d(
                values[layer.input.name], torch.tensor(weight), None if bias is None else torch.tensor(bias), *sizes
            )
            values[layer.result.name] = result.relu() if layer.activation else result
            self.seconds[layer.op.name] = time.perf_counter() - start
        return [values[value.name] for value in self.outputs]

    def timings(self):
        return self.seconds
