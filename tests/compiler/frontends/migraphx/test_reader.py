import re

import ml_dtypes
import numpy as np
import pytest
from models import Model, reference
from typer.testing import CliRunner

import redkiln
from redkiln.cli import app

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
RANDOM = np.random.default_rng(0)

DOT = """\
module {
  func.func @mlir_dot(%a: !migraphx.shaped<5x7xf32, 7x1>, %b: !migraphx.shaped<3x7xf32, 7x1>) \
-> !migraphx.shaped<5x3xf32, 3x1> attributes {arch = "gfx942", kernel = "mixr", num_cu = 304 : i64} {
    %0 = migraphx.transpose %b {permutation = [1, 0]} : <3x7xf32, 7x1> -> <7x3xf32, 1x7>
    %1 = migraphx.dot %a, %0 : <5x7xf32, 7x1>, <7x3xf32, 1x7> -> <5x3xf32, 3x1>
    return %1 : !migraphx.shaped<5x3xf32, 3x1>
  }
}
"""
OLD_DOT = """\
#loc1 = loc("x.py":1:2)
func.func private @dot(%a: tensor<5x7xf32> {mhal.read_access}, // no module, and older types
    %b: tensor<3x7xf32>) -> (tensor<5x3xf32> {mhal.write_access}) attributes {kernel} {
  %t = "migraphx.transpose"(%b) <{permutation = array<i64: 1, 0>}> : (tensor<3x7xf32>) -> tensor<7x3xf32>
  %u = migraphx.reshape %t{dims = [-1 : i64, 3], unknown = {a = [true, "x"]}} : <7x3xf32, 9x9> -> <7x3xf32, 3x1>
  %r = migraphx.dot(%a, %u) :
      (tensor<5x7xf32>, tensor<7x3xf32>) -> tensor<5x3xf32> loc(#loc1)
  func.return %r : tensor<5x3xf32>
}
func.func @wrapper(%a: tensor<5x7xf32>, %b: tensor<3x7xf32>) -> tensor<5x3xf32> {
  %token, %results = mhal.launch @dot (%a, %b) : (tensor<5x7xf32>, tensor<3x7xf32>) -> tensor<5x3xf32>
  mhal.await %token : !mhal.token
  return %results : tensor<5x3xf32>
}
module @device attributes {mhal.module} { func.func private @dot(tensor<1xf32>) }
"""


def noise(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def codes(*shape, dtype=np.int8):
    return RANDOM.integers(0, 256, shape).astype(dtype)


def module(arguments, *statements, results=1):
    """A statement is `name = op ... -> type`. The last ones are the results."""
    parts = [re.fullmatch(r"(\w+) = (.*) -> (.*)", statement).groups() for statement in statements]
    body = "".join(f"%{name} = migraphx.{op} : <f32> -> <{kind}>\n" for name, op, kind in parts)
    names, _, kinds = zip(*parts[-results:], strict=True)
    types = ", ".join(f"!migraphx.shaped<{kind}>" for kind in kinds)
    given = ", ".join(f"%{name}: !migraphx.shaped<{kind}>" for name, kind in arguments.items())
    return f"func.func @f({given}) -> ({types}) {{\n{body}return %{', %'.join(names)} : {types}\n}}".encode()


def check(text, feed, expected, device, tolerance=1e-5):
    program = redkiln.compile(text, device)
    for actual, wanted in zip(program.run(feed).values(), expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), tolerance, tolerance)
    return program


@pytest.mark.parametrize(
    "content",
    [DOT.encode(), OLD_DOT.encode(), DOT.replace("\n", "\r\n").encode("utf-8-sig"), OLD_DOT.encode("utf-16")],
    ids=["printed", "older", "bom-crlf", "utf-16"],
)
def test_every_form_of_the_text_gives_the_same_values(content, tmp_path, device):
    (tmp_path / "saved.txt").write_bytes(content)
    a, b = noise(5, 7), noise(3, 7)
    check(tmp_path / "saved.txt", {"a": a, "b": b}, [a @ b.T], device)


STRIDED = module(
    {"a": "2x5x7xf32, 56x1x8", "b": "2x7x3xf32, 0x3x1", "c": "2x5x3xf32, 1x0x2"},
    "p = dot %a, %b -> 2x5x3xf32",
    "s = add %p, %c -> 2x5x3xf32, 1x6x2",
    "r = relu %p -> 2x5x3xf32, 15x3x1",
    results=2,
)


@pytest.mark.parametrize("where", ["cpu", "sim:gfx942"])
def test_kernels_use_the_declared_strides(where):
    a, b, c = (
        noise(2, 5, 7),
        noise(7, 3) + np.zeros((2, 1, 1), "f4"),
        np.broadcast_to(noise(2, 1, 3), (2, 5, 3)),
    )
    feed = {"a": a, "b": b, "c": c}
    program = check(STRIDED, feed, [a @ b + c, np.maximum(a @ b, 0)], where)

    plan = program.plans[0]
    assert len(plan.launches) == 1
    assert [x.strides for x in plan.inputs + plan.outputs] == [
        (56, 1, 8),
        (0, 3, 1),
        (1, 0, 2),
        (1, 6, 2),
        None,
    ]
    assert [plan.buffers[x.buffer].size // 4 for x in plan.inputs] == [109, 21, 6]
    stream, buffers = program.device.stream(), {}
    for name, array in feed.items():
        buffers[name] = program.device.allocate(array.shape, array.dtype)
        buffers[name].write(array)
    np.testing.assert_allclose(program.run_async(buffers, stream)["output0"].numpy(), a @ b + c, 1e-5, 1e-5)
    with pytest.raises(redkiln.Error, match="'b' varies along axis 0"):
        program.run(feed | {"b": noise(2, 7, 3)})
    with pytest.raises(redkiln.Error, match="'b' varies along axis 0"):
        program.run_async(buffers | {"b": program.device.upload(noise(2, 7, 3))}, stream)


def test_the_commands_take_a_module_and_bundles_keep_its_layouts(tmp_path):
    source, bundle, saved = (tmp_path / name for name in ("m.mlir", "m.rkb", "out.npz"))
    source.write_bytes(STRIDED)
    for words in (
        ["build", source, "--target", "cpu,gfx942", "-o", bundle],
        ["run", bundle, "--device", "cpu"],
    ):
        assert CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).exit_code == 0
    assert redkiln.load(bundle, "cpu").signature.inputs[1].strides == (0, 3, 1)

    source.write_bytes(module({"x": "3xf8E4M3FN", "y": "3xf8E4M3FN"}, "r = add %x, %y -> 3xf8E4M3FN"))
    np.savez(tmp_path / "in.npz", x=np.array([1, 2, -3], FP8), y=np.float32([0.5, 4, 1]))
    words = ["run", source, "--device", "cpu", "--inputs", tmp_path / "in.npz", "--output", saved]
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert np.load(saved)["output0"].tolist() == [1.5, 6, -2]


def test_elementwise_operators_and_literals(device):
    x, y, table = noise(2, 3), np.abs(noise(3)) + 1, noise(2, 3)
    wanted = {
        "pow %y, %x": y**x,
        "recip %x": 1 / x,
        "clip %x, %low, %y": np.minimum(x, y),
        "where %c, %x, %hex": np.where(x > [[0, 1, -0.5], [2, -1, 0]], x, table),
        "greater_or_equal %x, %x": np.ones((2, 3)),
        "softmax %x {axis = 0 : i64}": np.exp(x) / np.exp(x).sum(0),
        "broadcast %m {axis = 0, out_lens = [2, 3]}": x.mean(1, keepdims=True).repeat(3, 1),
    }
    text = module(
        {"x": "2x3xf32", "y": "3xf32"},
        "low = literal(dense<0xFF800000> : tensor<1xf32>) -> 1xf32",
        "rows = literal(dense<[[0.0, 1.0, -5.0e-01], [2.0, -1.0, 0.0]]> : tensor<2x3xf32>) -> 2x3xf32",
        f'hex = literal(dense<"0x{table.tobytes().hex()}"> : tensor<2x3xf32>) -> 2x3xf32',
        "g = greater %x, %rows -> 2x3xf32",
        "c = convert %g -> 2x3xsi8",
        "mean = reduce_mean %x {axes = [-1]} -> 2x1xf32",
        "m = reshape %mean {dims = [2]} -> 2xf32",
        *(f"r{n} = {op} -> 2x3xf32" for n, op in enumerate(wanted)),
        results=len(wanted),
    )
    check(text, {"x": x, "y": y}, wanted.values(), device)


@pytest.mark.parametrize("strides, axis", [("0x3x1", 0), ("3x0x1", 1), ("6x3x1", 0)])
def test_multibroadcast_adds_axes_where_the_strides_are_zero(strides, axis, device):
    x = noise(2, 3)
    text = module(
        {"x": "2x3xf32"},
        f"s = multibroadcast %x {{out_dyn_dims = [], out_lens = [2, 2, 3]}} -> 2x2x3xf32, {strides}",
        "r = neg %s -> 2x2x3xf32",
    )
    check(text, {"x": x}, [-np.stack([x, x], axis)], device)


@pytest.mark.parametrize(
    "ours, op, theirs",
    [
        ("convolution", "Conv", {"pads": [1, 0, 2, 1], "dilations": [2, 1]}),
        ("convolution", "Conv", {"auto_pad": "SAME_LOWER"}),
        ("convolution", "Conv", {"auto_pad": "SAME_UPPER"}),
        ("backwards_data_convolution", "ConvTranspose", {"pads": [1, 0, 2, 1], "dilations": [2, 1]}),
    ],
)
def test_convolutions_agree_with_onnx_runtime(ours, op, theirs, device):
    m = Model()
    y = getattr(m, op)(m.input(2, 4, 9, 7), m.input(4, 2, 2, 3), group=2, strides=[2, 3], **theirs)
    expected = reference(m.proto(y), m.feed)[y]
    mode = [None, "SAME_LOWER", "SAME_UPPER"].index(theirs.get("auto_pad"))
    window = f"dilation = {theirs.get('dilations', [1, 1])}, padding = {theirs.get('pads', [0] * 4)}"
    text = module(
        {"x0": "2x4x9x7xf32, 252x1x28x4", "x1": "4x2x2x3xf32, 12x1x6x2"},
        f"y = {ours} %x0, %x1 {{{window}, group = 2, padding_mode = {mode}, stride = [2, 3]}} "
        f"-> {'x'.join(map(str, expected.shape))}xf32",
    )
    check(text, m.feed, [expected], device)


@pytest.mark.parametrize("element, dtype", [("si8", np.int8), ("ui8", np.uint8)])
def test_int4_weights_and_quantised_results(element, dtype, device):
    x, w, zero = codes(5, 6), codes(3, 4, dtype=dtype), np.array([3], dtype)
    nibbles = np.stack([w.view(np.uint8) & 15, w.view(np.uint8) >> 4], 1).reshape(6, 4).astype(int)
    nibbles -= 16 * (nibbles > 7) * (dtype == np.int8)
    quantised = np.clip(np.rint(x @ nibbles / 4) + 3, np.iinfo(dtype).min, np.iinfo(dtype).max)
    text = module(
        {"x": "5x6xi8", "w": f"3x4x{element}", "z": f"1x{element}"},
        "s = literal(dense<2.0> : tensor<1xf32>) -> 1xf32",
        "half = literal(dense<0.5> : tensor<1xf32>) -> 1xf32",
        f"u = unpack %w {{axis = 0}} -> 6x4x{element}",
        "p = quant_dot %x, %u -> 5x4xsi32",
        "d = dequantizelinear %p, %half -> 5x4xf32",
        f"q = quantizelinear %d, %s, %z -> 5x4x{element}",
        "r = dequantizelinear %q, %s, %z -> 5x4xf32",
        results=2,
    )
    check(text, {"x": x, "w": w, "z": zero}, [quantised, (quantised - 3) * 2], device, 0)


def test_fp8_and_block_scaled_fp4(device):
    x, w, scale = (
        noise(3, 8) * 300,
        noise(8, 2, dtype=FP4),
        np.float32(2) ** RANDOM.integers(-3, 3, (8, 2), "i1"),
    )
    rounded = np.clip(x, -448, 448).astype(FP8)
    text = module(
        {"x": "3x8xf32", "w": "8x2xf4E2M1FN", "s": "8x2xf32"},
        "one = literal(dense<1.0> : tensor<3x8xf32>) -> 3x8xf32",
        "e = convert %s -> 8x2xf8E8M0FNU",
        "q = quantizelinear %x, %one -> 3x8xf8E4M3FN, 1x3",
        "r = quant_dot %q scaled by %one, %w scaled by %e -> 3x2xf32",
        results=2,
    )
    product = rounded.astype(float) @ (w.astype(float) * scale)
    check(text, {"x": x, "w": w, "s": scale}, [rounded, product], device)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("%a, %0 :", "%a %0 :", r"line 4, column 26: expected .*',' .* but found '%0'"),
        ("  }\n}\n", "  }", "line 6, column 4: expected .* but found the end of the text"),
        (
            "migraphx.dot",
            "migraphx.pooling",
            "line 4, column 10: the operator migraphx.pooling is not supported",
        ),
        (
            "migraphx.dot %a,",
            "migraphx.attention { qk %a",
            "line 4, column 10: the operator migraphx.attention",
        ),
        ("%a, %0 :", "%a, %9 :", "line 4, column 10: migraphx.dot: %9 is not defined"),
        ("%a, %0 :", "%a :", "line 4, column 10: migraphx.dot: it does not take 1 operand"),
        ("%a, %0 :", "%a, %b :", r"line 4, column 10: migraphx.dot: expected \[..., M, K\]"),
        ("%1 = ", "%0 = ", "line 4, column 10: migraphx.dot: %0 is defined already"),
        ("[1, 0]", "[1, 1]", "line 3, column 10: migraphx.transpose: .* not a permutation"),
        ("permutation", "dims", "line 3, column 10: .* the attribute permutation"),
        ("-> <5x3xf32", "-> <5x4xf32", r"line 4, column 10: .* declared as float32\[5, 4\], but come out as"),
        ("<5x7xf32, 7x1>,", "<?x7xf32, 7x1>,", "line 2, column 27: .* open dimension"),
        ("<5x7xf32, 7x1>,", "<5x7xf80, 7x1>,", "line 2, column 27: the element type f80"),
        ("<5x7xf32, 7x1>,", "<5x7xf32, 1>,", "line 2, column 27: .* 2 dimensions, but 1 strides"),
        ("<5x7xf32, 7x1>,", "<5x7xf32, 3x1>,", "line 2, column 13: the strides of %a"),
        ("    return", "    // return", "line 2, column 13: @mlir_dot does not end with a return"),
        ("{perm", "{v = dense<[1, 2]> : tensor<3xi8>, perm", "line 3, column 37: the literal has 2 values"),
        (
            "  }\n}",
            "  }\n" + DOT[9:].replace("@mlir_dot", "@other"),
            "line 7, .* functions @mlir_dot, @other",
        ),
    ],
)
def test_errors_give_the_file_the_line_and_the_column(old, new, message, tmp_path):
    (tmp_path / "bad.mlir").write_text(DOT.replace(old, new, 1))
    with pytest.raises(redkiln.Error, match=f"bad.mlir: {message}"):
        redkiln.build(tmp_path / "bad.mlir", "gfx942")


def test_no_damage_to_a_module_gets_past_the_error_messages():
    from redkiln.compiler.frontends.migraphx import read

    random, refused = np.random.default_rng(1), 0
    for text in (DOT, OLD_DOT, STRIDED.decode()):
        words = re.findall(r"\w+|\W", text)
        for place, other in random.integers(0, len(words), (250, 2)):
            try:
                read("".join([*words[:place], words[other], *words[place + 1 :]]))
            except redkiln.Error as error:
                assert re.search(r"line \d+, column \d+", str(error))
                refused += 1
    assert refused > 300
