"""Changed weights are never stale, and unchanged ones cross to a GPU once."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch_backend import RADEON, compiled, spy

from redkiln.compiler.planner import Planner
from redkiln.errors import InputError
from redkiln.runtime import open_device
from redkiln.runtime.program.borrowed import BorrowedRun
from redkiln.runtime.queue import Queue
from redkiln.torch import mirrors

pytestmark = pytest.mark.ci


def _through_numpy(layer):
    layer.weight.detach().numpy()[0] += 1


CHANGES = [
    lambda layer: layer.weight.add_(1),
    lambda layer: layer.weight.data[1, 2].add_(1),
    lambda layer: setattr(layer.weight, "data", torch.randn(8, 8)),
    lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(8, 8))),
    lambda layer: layer.load_state_dict(nn.Linear(8, 8).state_dict()),
    lambda layer: torch.mm(torch.randn(8, 2), torch.randn(2, 8), out=layer.weight.data),
    lambda layer: layer.weight.untyped_storage().fill_(0),
    _through_numpy,
]


@pytest.mark.parametrize("where", ["cpu", RADEON, "the test's device"])
@torch.no_grad()
def test_changed_weights_are_never_stale(monkeypatch, where, device):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    run = compiled(layer, device=device if " " in where else where)
    run(x)
    plans = spy(monkeypatch, Planner, "plan")
    for change in CHANGES:
        change(layer)
        for _ in range(2):
            torch.testing.assert_close(run(x), layer(x))
    assert not plans


ROWS, WIDTH, ROW = 96, 1024, 50
OFFSET = 4 * (ROW * WIDTH + 7)


def _poke(array):
    return lambda value: array.reshape(-1).__setitem__(OFFSET // 4, value)


def _bytes_at(table):
    return (ctypes.c_char * 4).from_address(table.weight.data_ptr() + OFFSET)


def _write(path, value):
    with path.open("r+b") as file:
        file.seek(OFFSET)
        file.write(np.float32(value).tobytes())


def _mapped(table, path, shared):
    table.weight.numpy().tofile(path)
    table.weight.data = torch.from_file(str(path), shared, ROWS * WIDTH).view(ROWS, WIDTH)


def a_kept_array(table, path):
    return _poke(table.weight.numpy())


def numpys_own_memory(table, path):
    table.weight.data = torch.from_numpy(array := np.ones((ROWS, WIDTH), np.float32))
    return _poke(array)


def a_kept_address(table, path):
    place = _bytes_at(table)
    return lambda value: setattr(place, "raw", np.float32(value).tobytes())


def another_thread(table, path):
    write = a_kept_address(table, path)
    return lambda value: list(ThreadPoolExecutor(1).map(write, [value]))


def a_system_call(table, path):
    place = _bytes_at(table)

    def read(value):
        path.write_bytes(np.float32(value).tobytes())
        with path.open("rb", buffering=0) as file:
            file.readinto(place)

    return read


def a_file_that_is_shared(table, path):
    _mapped(table, path, shared=True)
    return lambda value: _write(path, value)


def a_file_that_is_saved_anew(table, path):
    _mapped(table, path, shared=False)
    return lambda value: np.full((ROWS, WIDTH), value, np.float32).tofile(path)


def a_storage_that_is_freed_and_filled(table, path):
    def refill(value):
        table.weight.untyped_storage().resize_(0).resize_(4 * ROWS * WIDTH)
        table.weight.data.fill_(value)

    return refill


ROUTES = [
    a_kept_array, numpys_own_memory, a_kept_address, another_thread, a_system_call, a_file_that_is_shared,
    a_file_that_is_saved_anew, a_storage_that_is_freed_and_filled,
]  # fmt: skip


@pytest.mark.parametrize("has_watches", [True, False])
def test_no_route_hides_a_change(monkeypatch, tmp_path, has_watches):
    """Two devices hold a copy each, and take turns in finding the change first."""
    monkeypatch.setattr(mirrors, "_PIECE_BYTES", 1 << 16)
    if not has_watches:
        monkeypatch.setattr(mirrors, "Watch", mock.Mock(side_effect=OSError))
    rows = torch.tensor([0, ROW])
    for route in ROUTES:
        table = nn.Embedding(ROWS, WIDTH, _freeze=True)
        write = route(table, tmp_path / route.__name__)
        one, other = (compiled(table, device=device) for device in (RADEON, "sim:sm_90"))
        for value, runs in enumerate([[one] * 3, [one] * 4, [other, other, one, other], [other, one], [one]]):
            write(value)
            assert table.weight[ROW, 7] == value
            for run in runs:
                assert torch.equal(run(rows), table(rows)), route.__name__


def test_the_ends_of_a_weight_and_its_neighbours_in_one_storage(monkeypatch):
    def function(index):
        return first[index] + second[index]

    block, index = torch.randn(80_000), torch.tensor([0, 39_990])
    first, second = (nn.Parameter(block[n:][:39_991], False) for n in (3, 40_001))
    run = compiled(function, device=RADEON)
    for place in 3, 39_993, 40_001, 79_991:
        for _ in range(3):
            torch.testing.assert_close(run(index), function(index))
        block.numpy()[place] += 1
    torch.testing.assert_close(run(index), function(index))
    sent = spy(monkeypatch, mirrors._Piece, "send")
    run(index)
    assert not sent


def test_a_stale_index_fails_no_call():
    def function(x):
        return x[order]

    order, run = nn.Parameter(torch.tensor([6, 1]), False), compiled(function, dynamic=True, device=RADEON)
    run(torch.randn(7))
    order.numpy()[0] = 2
    torch.testing.assert_close(run(x := torch.randn(5)), function(x))


@torch.no_grad()
@pytest.mark.parametrize("where", [RADEON, "cpu"])
def test_a_weight_whose_storage_was_freed_is_refused(where):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    (run := compiled(layer, device=where))(x)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(InputError, match="freed"):
        run(x)
    layer.weight.data = torch.randn(8, 8)
    torch.testing.assert_close(run(x), layer(x))


def test_a_weight_that_changes_each_time_costs_no_second_run(monkeypatch):
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(3, 8)
    run, runs = compiled(layer, device=RADEON), spy(monkeypatch, BorrowedRun, "complete")
    for _ in range(6):
        torch.testing.assert_close(run(x), layer(x))
        layer.weight += 1
    assert len(runs) == 6 + 1


@pytest.mark.parametrize("mmap", [None, False, True])
def test_weights_cross_once_and_go_with_their_module(monkeypatch, tmp_path, mmap):
    layer, x, gpu = nn.Linear(128, 128, bias=False), torch.randn(1, 128), open_device(RADEON)
    if mmap is not None:
        torch.save(layer.state_dict(), tmp_path / "weights")
        layer.load_state_dict(torch.load(tmp_path / "weights", mmap=mmap), assign=True)
    size, run = layer.weight.nbytes, compiled(layer, device=RADEON)
    gc.collect()
    before = gpu.allocated_bytes
    run(x)
    assert size <= gpu.allocated_bytes - before < 1.5 * size
    work = spy(monkeypatch, Queue, "submit")
    torch.testing.assert_close(run(x), layer(x))
    assert 0 < max(operation.extent[0] for _, operation in work if hasattr(operation, "extent")) < size
    del layer, run, work[:]
    gc.collect()
    assert gpu.allocated_bytes - before < size / 2
