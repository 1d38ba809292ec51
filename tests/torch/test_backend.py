"""What the backend compiles, what it leaves to PyTorch, and its options."""

import warnings

import pytest
import torch
from torch import fx, nn
from torch._higher_order_ops import while_loop
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_backend import agree, compiled, spy

import redkiln
from redkiln.codegen import language
from redkiln.torch import backend, partition
from redkiln.torch.part import Part

pytestmark = pytest.mark.ci


def test_a_checkpoint_draws_the_same_numbers_again():
    def function(x, w):
        return checkpoint(lambda x: functional.dropout(x @ w).tanh(), x, use_reentrant=False).sum()

    x, w, gradients = torch.randn(4, 5, requires_grad=True), torch.randn(5, 3), []
    for run in function, compiled(function):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(x, w), x))
    torch.testing.assert_close(*gradients)


def test_a_gpus_way_to_draw_again_is_left_to_pytorch():
    graph, redraw = fx.Graph(), torch._prims.rng_prims.graphsafe_run_with_rng_state
    x, state = graph.placeholder("x"), graph.placeholder("state")
    mask = graph.call_function(redraw, (torch.ops.aten.bernoulli.p, x, 0.5), {"rng_state": state})
    graph.output((y := graph.call_function(torch.ops.aten.mul.Tensor, (x, mask)),))
    x.meta["val"] = y.meta["val"] = FakeTensorMode().from_tensor(torch.ones(3))
    backend.compile_graph(backend.BackendOptions(strict=True), True, fx.GraphModule({}, graph), ())
    assert mask.meta["val"].shape == (3,)


def test_branches_and_loops_are_compiled(monkeypatch, home):
    def function(x, w):
        y = torch.cond(x.sum() > 0, lambda x: (x @ w).relu(), lambda x: x.cos(), (x + 1,))
        count = torch.zeros((), dtype=torch.int64)
        return while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, (y @ w).tanh()), (count, y))

    runs = spy(monkeypatch, Part, "run")
    for x in torch.rand(3, 4), -torch.rand(3, 4), torch.rand(5, 4):
        agree(function, x, torch.randn(4, 4))
    assert len(runs) >= 3 * (2 + 4 + 3)


def test_an_operator_that_we_lack_is_named_once(monkeypatch, home):
    def function(x):
        return torch.linalg.matrix_exp(torch.linalg.matrix_exp(x / 9) / 2).relu()

    monkeypatch.setattr(backend, "_named", set())
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for x in torch.randn(4, 4), torch.randn(2, 3, 3):
            agree(function, x, strict=False)
    assert sum(str(warning.message).count("matrix_exp") for warning in seen) == 1
    with pytest.raises(Exception, match=r"cannot compile aten.linalg_matrix_exp"):
        compiled(function)(x)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_interpolated_by_pytorch_and_floats_by_us(mode, monkeypatch):
    resize, image = (
        nn.Upsample(scale_factor=1.7, mode=mode),
        torch.randint(256, (1, 3, 17, 23), dtype=torch.uint8),
    )

    def function(x):
        return resize(x) // 2, functional.interpolate(x, (x.shape[2] - 3, 9), mode=mode, align_corners=True)

    monkeypatch.setattr(backend, "_named", set())
    run = compiled(function, dynamic=True, strict=False)
    with pytest.warns(UserWarning, match=f"upsample_{mode}2d"):
        for x in image, image[..., 2:, 1:].clone():
            torch.testing.assert_close(run(x), function(x), rtol=0, atol=0)
    with pytest.raises(redkiln.errors.UnsupportedError, match=f"upsample_{mode}2d"):
        redkiln.compile(torch.export.export(resize, (image,)))
    agree(resize, image / 255)


@pytest.mark.filterwarnings("ignore:redkiln leaves")
def test_spaced_integers_are_rounded_as_in_eager():
    def function(x):
        spaced = [torch.linspace(*ends, 50, dtype=x.dtype) for ends in ((0, 7), (-2.5, 4.3), (x[0], x[1]))]
        return [y + x[0] for y in (*spaced, torch.logspace(0, 9, 50, dtype=x.dtype))]

    x = torch.tensor([0, 16777219])
    torch.testing.assert_close(compiled(function, strict=False)(x), function(x), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:redkiln leaves")
def test_what_pytorch_runs_keeps_its_conjugations_in_the_first_call():
    agree(lambda z: torch.linalg.pinv(z + 1) * 2, torch.randn(2, 6, 3, dtype=torch.complex64), strict=False)


@torch.no_grad()
def test_kernels_read_weights_early_as_they_do_constants(monkeypatch):
    """The simulator fails a kernel that touches anything else before the previous one has ended."""
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).half()
    made = spy(monkeypatch, language, "buffer_parameter")
    for rows in 1, 48:
        x = torch.randn(rows, 64).half()
        torch.testing.assert_close(
            compiled(model, False, device="sim:sm_90")(x), model(x), rtol=5e-3, atol=5e-3
        )
    assert sum(arguments[-1] is True for arguments in made if len(arguments) == 5) == 2 * 6


def test_what_pytorch_unpacks_is_not_all_held_at_once(monkeypatch):
    def function(x, weights):
        for w in weights:
            x = x @ torch.linalg.matrix_exp(w)
        return x

    monkeypatch.setattr(backend, "_named", {"aten.linalg_matrix_exp.default"})
    monkeypatch.setattr(partition, "_MOST_AHEAD", 2 * 64)
    runs = spy(monkeypatch, Part, "run")
    agree(function, torch.randn(2, 4), [torch.randn(4, 4) / 9 for _ in range(6)], strict=False)
    assert max(len(inputs) for _, _, inputs in runs) <= 1 + 3


def test_an_index_out_of_range_fails():
    run = compiled(nn.Embedding(5, 4))
    with pytest.raises(redkiln.errors.InputError, match="out of range"):
        run(torch.tensor([1, 5]))
    assert run(torch.tensor([1, 4])).shape == (2, 4)


@torch.no_grad()
def test_fp16_that_overflows_is_widened(home):
    def function(x, w):
        return (x @ w) @ w / 1e6

    x, w = torch.full((16, 16), 300.0), torch.full((16, 16), 100.0)
    torch.testing.assert_close(compiled(function, precision="fp16")(x, w), function(x, w), rtol=2e-3, atol=0)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'devise'"):
        compiled(torch.relu, devise="hip")(torch.ones(2))
