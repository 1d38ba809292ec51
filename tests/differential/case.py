"""An ONNX graph that grows node by node, with ONNX Runtime's value of every tensor for every feed.

Beside each value go two twins, to which every inexact node adds opposite errors. How far they drift is
the tensor's tolerance, and a node that magnifies their drift is refused as ill-conditioned.
"""

import random
from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

OPSET = 20
INEXACT = {
    "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Exp", "Log", "Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Sin",
    "LeakyRelu", "PRelu", "HardSwish", "Sum", "Mean", "Cast", "MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose",
    "AveragePool", "GlobalAveragePool", "LpPool", "Resize", "Softmax", "LogSoftmax", "LayerNormalization",
    "InstanceNormalization", "BatchNormalization", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceL2",
    "ReduceSumSquare", "ReduceLogSumExp", "CumSum", "DequantizeLinear", "ScatterElements", "DynamicQuantizeLinear",
    "MatMulNBits", "ScatterND", "If", "Loop",
}  # fmt: skip
# These keep the sign of a zero, or give the one that IEEE 754 prescribes. ONNX Runtime's Where does not.
SIGNED = {
    "Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split", "Concat", "Pad",
    "Gather", "GatherElements", "GatherND", "Compress", "Trilu", "DepthToSpace", "SpaceToDepth", "Neg", "Abs", "Add",
    "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Cast", "Floor", "Ceil",
}  # fmt: skip
# ONNX leaves open what these make of a NaN, and of an infinity.
NO_NAN = {
    "ReduceMax", "ReduceMin", "ReduceLogSumExp", "MaxPool", "GlobalMaxPool", "ArgMax", "ArgMin", "TopK", "Sign",
    "ScatterElements",
}  # fmt: skip
NO_INFINITY = {"Resize", "QuantizeLinear", "DynamicQuantizeLinear", "Unique", "NonMaxSuppression"}
# Nor does it say how these combine an infinite weight with the zeros that they make themselves.
FINITE_WEIGHTS = {"Conv", "ConvTranspose", "InstanceNormalization", "LayerNormalization"}
SIZED_BY_DATA = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}
SPECIALS = [np.inf, -np.inf, np.nan, 0.0, -0.0, -0.0]
_MOST_ELEMENTS = 60_000
_LARGEST = 1000


class Refused(Exception):
    """The node is invalid for some feed, or its result could not be compared."""


def reads(node):
    """Its inputs, and what its bodies take from outside."""
    names = [name for name in node.input if name]
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in body.input} | {name for inner in body.node for name in inner.output}
        names += [name for inner in body.node for name in reads(inner) if name not in own]
    return list(dict.fromkeys(names))


def _finite(array):
    return np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)


@dataclass(eq=False)
class Tensor:
    name: str
    values: list  # for each feed: the value, and its two twins
    exact: bool = True  # No inexact node lies before it.
    signed: bool = True  # The signs of its zeros are certain.
    may_be_sized_by_data: bool = False

    @property
    def dtype(self):
        return self.values[0][0].dtype

    @property
    def dims(self):
        """Each is a number, or a tuple with an extent for each feed."""
        extents = zip(*(value[0].shape for value in self.values), strict=True)
        return [each[0] if len(set(each)) == 1 else each for each in extents]

    @property
    def rank(self):
        return self.values[0][0].ndim

    def drift(self, feed):
        value, *twins = map(_finite, self.values[feed])
        return max(np.abs(twin - value).max(initial=0) for twin in twins)

    def largest(self, feed):
        value = self.values[feed][0].astype(np.float64)
        return np.abs(value[np.isfinite(value)]).max(initial=0)


@dataclass
class Case:
    """`case.Relu(x)` adds a node. An operand that is no Tensor is a constant; a float takes the first's type."""

    seed: int
    feeds: int
    float_type: np.dtype
    precision: str
    has_specials: bool = False  # Its inputs hold infinities, NaN and zeros of both signs.
    has_random_configs: bool = False
    seems_large: bool = False  # to the compiler, whose thresholds are lowered
    nodes: list = field(default_factory=list)
    tensors: dict = field(default_factory=dict)
    constants: set = field(default_factory=set)
    pinned: set = field(default_factory=set)  # inner values that must be outputs
    origins: dict = field(default_factory=dict)  # of each updated tensor, its first version
    outputs: list = field(default_factory=list)

    def __post_init__(self):
        self.random, self.numbers = random.Random(self.seed), np.random.default_rng(self.seed)
        self.is_half = self.float_type == np.float16 or self.precision != "model"
        self.epsilon = 1.6e-2 if self.precision == "bf16" else 2e-3 if self.is_half else 1e-5

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.add(op, *operands, **attributes)

    def noise(self, shape, dtype=None, scale=1.0):
        dtype = np.dtype(dtype or self.float_type)
        if dtype.kind == "f":
            return np.asarray(self.numbers.standard_normal(shape) * scale, dtype)
        low, high = {"b": (0, 2), "u": (0, 12), "i": (-9, 10)}[dtype.kind]
        return np.asarray(self.numbers.integers(low, high, shape), dtype)

    def with_specials(self, array):
        """So few that most results stay finite, or else only zeros."""
        if self.has_specials and array.dtype.kind == "f" and array.size:
            is_tame = self.numbers.random() < 0.4
            count = array.size // 4 + 1 if is_tame else self.numbers.integers(1, 5)
            values = self.numbers.choice(SPECIALS[3:] if is_tame else SPECIALS, count)
            array.flat[self.numbers.integers(0, array.size, count)] = values
        return array

    def tensor(self, prefix, arrays, inexact=False):
        tensor = Tensor(
            f"{prefix}{len(self.tensors)}", [self._shaken(each) if inexact else each for each in arrays]
        )
        tensor.exact = not inexact or tensor.dtype.kind != "f"
        self.tensors[tensor.name] = tensor
        return tensor

    def _shaken(self, triple):
        value, up, down = triple
        if value.dtype.kind != "f" or not value.size:
            return triple
        size = np.abs(_finite(value))
        sign = self.numbers.choice([-1, -0.6, 0.6, 1], value.shape)
        error = sign * self.epsilon * (size + min(size.mean(), 1) / 4 + 1e-3)
        with np.errstate(over="ignore"):
            return value, np.asarray(up + error, value.dtype), np.asarray(down - error, value.dtype)

    def input(self, dims, dtype=None, make=None):
        """`make(shape, feed)` gives the values, where noise will not do."""
        shapes = [[d if isinstance(d, int) else d[feed] for d in dims] for feed in range(self.feeds)]
        if max(np.prod(shape) for shape in shapes) > _MOST_ELEMENTS:
            raise Refused
        arrays = [
            np.asarray(make(s, feed)) if make else self.with_specials(self.noise(s, dtype))
            for feed, s in enumerate(shapes)
        ]
        return self.tensor("x", [(x, x, x) for x in arrays], self.precision != "model")

    def constant(self, value, like=None):
        array = np.asarray(value)
        if like is not None and not isinstance(value, np.ndarray | np.generic) and array.dtype.kind == "f":
            array = array.astype(like.dtype)
        tensor = self.tensor("w", [(array, array, array)] * self.feeds)
        self.constants.add(tensor.name)
        return tensor

    def add(self, op, *operands, outputs=1, wild=False, **attributes):
        """A `wild` result may be huge or not finite."""
        like = next((x for x in operands if isinstance(x, Tensor) and x.dtype != bool), None)
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x, like) for x in operands]
        names = [f"t{len(self.tensors) + number}" for number in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        results = self.results_of(node, self.tensors, wild)
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def results_of(self, node, tensors, wild=False):
        """New Tensors for what the node makes of `tensors`."""
        op, inputs = node.op_type, [tensors[name] for name in reads(node)]
        floats = [triple[0] for x in inputs if x.dtype.kind == "f" for triple in x.values]
        is_rounding = op == "Cast" and helper.tensor_dtype_to_np_dtype(node.attribute[0].i).kind in "iu"
        if (op in NO_INFINITY or is_rounding) and not all(np.isfinite(x).all() for x in floats):
            raise Refused
        if op in FINITE_WEIGHTS and not all(np.isfinite(x[0]).all() for w in inputs[1:] for x in w.values):
            raise Refused
        if op in NO_NAN and any(np.isnan(x).any() for x in floats):
            raise Refused
        try:
            arrays = self._evaluate(node, tensors)
        except Exception as error:
            raise Refused from error
        results = [self.tensor("t", each, op in INEXACT or self.precision != "model") for each in arrays]
        is_fed_size = op in ("Slice", "TopK", "Range") and not self.constants.issuperset(node.input[1:])
        is_sized_by_data = is_fed_size or op in SIZED_BY_DATA or any(x.may_be_sized_by_data for x in inputs)
        for tensor in results:
            tensor.may_be_sized_by_data = is_sized_by_data
            if tensor.dtype.kind == "f":
                tensor.signed = op in SIGNED and all(x.signed and x.exact for x in inputs)
                tensor.exact &= all(x.exact for x in inputs)
            self.judge(tensor, wild)
        return results

    def _evaluate(self, node, tensors):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        proto, inputs = self._model([node], [helper.make_empty_tensor_value_info(n) for n in node.output])
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        runs = [
            [
                session.run(None, {x.name: tensors[x.name].values[feed][twin] for x in inputs})
                for twin in range(3)
            ]
            for feed in range(self.feeds)
        ]
        return [
            [tuple(run[number] for run in triple) for triple in runs] for number in range(len(node.output))
        ]

    def judge(self, tensor, wild):
        if len({triple[0].ndim for triple in tensor.values}) > 1 or tensor.rank > 6:
            raise Refused
        for feed, (value, *twins) in enumerate(tensor.values):
            if value.size > _MOST_ELEMENTS or any(twin.shape != value.shape for twin in twins):
                raise Refused
            largest, is_float = tensor.largest(feed), value.dtype.kind == "f"
            if not wild and (largest > _LARGEST or not (self.has_specials or np.isfinite(value).all())):
                raise Refused
            first, *others = (np.where(np.isfinite(x), 0, x) for x in (value, *twins))
            if is_float and not all(np.array_equal(first, x, equal_nan=True) for x in others):
                raise Refused
            if tensor.drift(feed) > is_float * min(200 * self.epsilon, 0.1) * (largest + 0.01):
                raise Refused

    def _declare(self, tensor):
        """Exporters also leave sizes open that never change, and that must agree with a weight's."""
        chance = random.Random(f"{self.seed} {tensor.name}")
        dims = [d if isinstance(d, int) else "n" + "_".join(map(str, d)) for d in tensor.dims]
        dims = [None if self.seed % 5 == 0 and chance.random() < 0.4 else d for d in dims]
        return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), dims)

    def _model(self, nodes, outputs):
        made = {name for node in nodes for name in node.output}
        used = [name for node in nodes for name in reads(node)] + [output.name for output in outputs]
        sources = [self.tensors[name] for name in dict.fromkeys(used) if name not in made]
        inputs = [x for x in sources if x.name not in self.constants]
        weights = [numpy_helper.from_array(x.values[0][0], x.name) for x in sources if x not in inputs]
        graph = helper.make_graph(nodes, "case", list(map(self._declare, inputs)), outputs, weights)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9), inputs

    def live_nodes(self):
        needed, live = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                live.insert(0, node)
                needed.update(reads(node))
        return live

    def model(self):
        """The model, and the Tensors that are its inputs."""
        outputs = []
        for tensor in map(self.tensors.get, self.outputs):
            kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
            outputs.append(helper.make_tensor_value_info(tensor.name, kind, [None] * tensor.rank))
        return self._model(self.live_nodes(), outputs)

    def __str__(self):
        def show(name):
            if name not in self.constants:
                return name or '""'
            value = self.tensors[name].values[0][0]
            return str(value.tolist()) if value.size <= 8 else f"{name}{list(value.shape)}"

        def lines(nodes, indent=""):
            for node in nodes:
                plain = [
                    f"{a.name}={helper.get_attribute_value(a)}" for a in node.attribute if not a.HasField("g")
                ]
                call, dims = ", ".join([*map(show, node.input), *plain]), self.tensors[node.output[0]].dims
                yield f"{indent}{', '.join(node.output)} = {node.op_type}({call})  # {dims}"
                for body in (a.g for a in node.attribute if a.HasField("g")):
                    takes, gives = (", ".join(x.name for x in ports) for ports in (body.input, body.output))
                    yield f"{indent}  {body.name}({takes}) -> {gives}:"
                    yield from lines(body.node, indent + "    ")

        inputs = [f"{x.name} = input({x.dims}, {x.dtype})" for x in self.model()[1]]
        options = f"precision={self.precision}, random configs: {self.has_random_configs}, large: {self.seems_large}"
        return "\n".join(
            [*inputs, *lines(self.live_nodes()), f"return {', '.join(self.outputs)}  # {options}"]
        )
