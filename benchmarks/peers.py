"""PyTorch peers that hold the weights of an ONNX file, in fp16 on the GPU.

A convolutional network is translated node by node, with its batch norms already folded. A transformer
becomes the lean form: one product for queries, keys and values, and PyTorch's fused attention.
"""

import operator

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper


def _constants(proto):
    found = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    literals = (node for node in proto.graph.node if node.op_type == "Constant")
    return found | {node.output[0]: numpy_helper.to_array(node.attribute[0].t) for node in literals}


def to_device(array, device):
    tensor = torch.from_numpy(np.array(array)).to(device)
    tensor = tensor.half() if tensor.is_floating_point() else tensor
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def peer_for(proto, device="cuda"):
    """A module from the model's inputs to a tuple of its outputs."""
    is_transformer = sum(node.op_type == "MatMul" for node in proto.graph.node) >= 8
    return (LeanTransformer(proto, device) if is_transformer else translated(proto, device)).eval()


def translated(proto, device):
    constants, root, graph = _constants(proto), torch.nn.Module(), torch.fx.Graph()
    values = {port.name: graph.placeholder(f"input{number}") for number, port in enumerate(proto.graph.input)}
    producers = {node.output[0]: node for node in proto.graph.node}

    def tensor(name):
        if name not in values:
            root.register_parameter(
                f"p{len(values)}", torch.nn.Parameter(to_device(constants[name], device), False)
            )
            values[name] = graph.get_attr(f"p{len(values)}")
        return values[name]

    def call(function, *args):
        return graph.call_function(function, args)

    def convert(node, a):
        kind, x = node.op_type, tensor(node.input[0])
        given = [constants.get(name) for name in node.input]
        if kind == "Conv":
            top, left, bottom, right = a.get("pads", [0] * 4)
            if (top, left) != (bottom, right):
                x, top, left = call(F.pad, x, (left, right, top, bottom)), 0, 0
            weight, bias = (*map(tensor, node.input[1:]), None)[:2]
            return call(F.conv2d, x, weight, bias, a["strides"], (top, left), a["dilations"], a["group"])
        gate = producers.get(node.input[-1])
        if (
            kind == "Mul"
            and gate is not None
            and gate.op_type == "Sigmoid"
            and gate.input[0] == node.input[0]
        ):
            return call(F.silu, x)
        if kind in ("Add", "Sub", "Mul", "Div"):
            return call(
                {"Div": operator.truediv}.get(kind) or getattr(operator, kind.lower()),
                x,
                tensor(node.input[1]),
            )
        return {
            "Relu": lambda: call(F.relu, x),
            "Sigmoid": lambda: call(torch.sigmoid, x),
            "Clip": lambda: call(torch.clamp, x, given[1].item(), given[2].item()),
            "MaxPool": lambda: call(F.max_pool2d, x, a["kernel_shape"], a["strides"], a["pads"][:2]),
            "ReduceMean": lambda: call(torch.mean, x, given[1].tolist(), bool(a.get("keepdims", 1))),
            "Reshape": lambda: call(torch.reshape, x, given[1].tolist()),
            "Squeeze": lambda: call(torch.squeeze, x, given[1].tolist()),
            "Transpose": lambda: call(torch.permute, x, a["perm"]),
            "Softmax": lambda: call(torch.softmax, x, a["axis"]),
            "Gemm": lambda: call(F.linear, x, *map(tensor, node.input[1:])),
            "Concat": lambda: call(torch.cat, list(map(tensor, node.input)), a["axis"]),
            "Split": lambda: call(torch.chunk, x, len(node.output), a["axis"]),
            "Resize": lambda: call(F.interpolate, x, None, given[2][2:].tolist()),
        }[kind]()

    for node in proto.graph.node:
        result = convert(node, {item.name: helper.get_attribute_value(item) for item in node.attribute})
        for number, name in enumerate(node.output):
            values[name] = call(operator.getitem, result, number) if node.op_type == "Split" else result
    graph.output(tuple(values[port.name] for port in proto.graph.output))
    graph.eliminate_dead_code()
    return torch.fx.GraphModule(root, graph)


class LeanTransformer(torch.nn.Module):
    """BERT's encoder, or ViT's if the file has a convolution."""

    def __init__(self, proto, device):
        super().__init__()
        constants, nodes = _constants(proto), list(proto.graph.node)

        def keep(*arrays):
            return torch.nn.ParameterList(torch.nn.Parameter(to_device(x, device), False) for x in arrays)

        def known(node):
            return [constants[name] for name in node.input if name in constants]

        def after(node):
            return next(other for other in nodes if node.output[0] in other.input)

        def of_kind(kind):
            return [node for node in nodes if node.op_type == kind and known(node)]

        linear = [(known(node)[0].T, known(after(node))[0]) for node in of_kind("MatMul")]
        scales = [node for node in of_kind("Mul") if known(node)[0].size > 1]
        norms = [known(node) for node in of_kind("LayerNormalization")] or [
            known(n) + known(after(n)) for n in scales
        ]
        self.norms = torch.nn.ModuleList(keep(*pair) for pair in norms)
        self.layers = torch.nn.ModuleList()
        for first in range(0, len(linear), 6):
            joined = [np.concatenate(parts) for parts in zip(*linear[first : first + 3], strict=True)]
            self.layers.append(keep(*joined, *(x for pair in linear[first + 3 : first + 6] for x in pair)))
        self.width, self.heads = len(norms[0][0]), 12
        self.last = keep(*(x for node in of_kind("Gemm") for x in known(node)))
        self.is_vision = bool(of_kind("Conv"))
        if self.is_vision:
            self.start = keep(
                *known(of_kind("Conv")[0]), *known(of_kind("Concat")[0]), *known(of_kind("Add")[0])
            )
        else:
            tables = [x for node in of_kind("Gather") for x in known(node) if x.shape[1:] == (self.width,)]
            self.start = keep(*sorted(tables, key=len))

    def norm(self, x, number):
        return F.layer_norm(x, (self.width,), self.norms[number][0], self.norms[number][1], 1e-12)

    def attend(self, x, layer, mask):
        q, k, v = F.linear(x, layer[0], layer[1]).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return F.linear(
            F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), layer[2], layer[3]
        )

    def feed_forward(self, x, layer):
        return F.linear(F.gelu(F.linear(x, layer[4], layer[5])), layer[6], layer[7])

    def forward(self, x, mask=None, types=None):
        if self.is_vision:
            weight, bias, token, positions = (self.start[i] for i in range(4))
            x = F.conv2d(x, weight, bias, weight.shape[2:]).flatten(2).transpose(1, 2)
            x = torch.cat([token.expand(len(x), -1, -1), x], 1) + positions
            for number, layer in enumerate(self.layers):
                x = x + self.attend(self.norm(x, 2 * number), layer, None)
                x = x + self.feed_forward(self.norm(x, 2 * number + 1), layer)
            return (F.linear(self.norm(x[:, 0], -1), self.last[0], self.last[1]),)
        kinds, positions, words = (self.start[i] for i in range(3))
        x = self.norm(F.embedding(x, words) + F.embedding(types, kinds) + positions[: x.shape[1]], 0)
        mask = (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        for number, layer in enumerate(self.layers):
            x = self.norm(x + self.attend(x, layer, mask), 2 * number + 1)
            x = self.norm(x + self.feed_forward(x, layer), 2 * number + 2)
        return (x, torch.tanh(F.linear(x[:, 0], self.last[0], self.last[1]))) if len(self.last) else (x,)
