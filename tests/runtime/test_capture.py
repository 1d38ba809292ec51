"""HIP's rules of capture. `defect_N` is the Nth fault of HIP's first implementation of graphs."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from runtime.kit import in_thread, numbers

from redkiln.runtime import errors, thread_capture_mode


def raises(code):
    return pytest.raises(errors.RuleError, check=lambda error: error.code == code)


def assert_usable(kit, *streams):
    for stream in streams:
        x = kit.ints([1])
        assert stream.capture_status == "none"
        with stream.capture() as graph:
            stream.fill(x, 5)
        graph.instantiate().launch(stream)
        stream.launch(*kit.affine(x, x, 2, 0))
        assert x.numpy().tolist() == [10]


def test_a_capture_runs_nothing_and_its_replay_reads_sources_afresh(kit, stream):
    x, pinned, seen = kit.ints([0, 0, 0]), kit.device.allocate(2, np.int32, pinned=True), []
    with stream.capture() as graph:
        stream.fill(x, 7)
        stream.copy(x[:2], pinned)
        stream.launch(*kit.affine(x, x, 2, 1))
        stream.callback(seen.append, "called")
    assert [node.kind for node in graph.nodes] == ["memset", "memcpy", "kernel", "host"]
    assert (x.numpy().tolist(), seen) == ([0, 0, 0], [])
    executable = graph.instantiate()
    for value in (1, 2):
        pinned.array[:] = value
        executable.launch(stream)
        assert x.numpy().tolist() == [2 * value + 1, 2 * value + 1, 15]
    assert seen == ["called"] * 2


def test_nested_forks_become_branches(kit, stream, other):
    third = kit.device.stream()
    with stream.capture() as graph:
        stream.callback(int)
        other.wait(stream.record())
        other.callback(float)
        third.wait(other.record())
        third.callback(str)
        other.wait(third.record())
        stream.callback(list)
        stream.wait(other.record())
        assert third.capture_status == "active"
        stream.callback(dict)
    edges = {node.label: sorted(before.label for before in node.dependencies) for node in graph.nodes}
    assert edges == {
        "int": [],
        "float": ["int"],
        "str": ["float"],
        "list": ["int"],
        "dict": ["float", "list", "str"],
    }
    assert_usable(kit, stream, other, third)


def test_an_executable_is_captured_as_a_child(kit, stream):
    x = kit.ints([1])
    with stream.capture() as inner:
        stream.launch(*kit.affine(x, x, 2, 0))
    executable = inner.instantiate()
    with stream.capture() as outer:
        executable.launch(stream)
        executable.launch(stream)
    outer.instantiate().launch(stream)
    assert ([node.kind for node in outer.nodes], x.numpy().tolist()) == (["child", "child"], [4])


def test_a_free_during_a_capture_is_deferred(kit, stream):
    buffer = kit.device.allocate(4096)
    before = kit.device.allocated_bytes
    with stream.capture():
        buffer.close()
        assert (kit.device.allocated_bytes, stream.capture_status) == (before, "active")
    assert kit.device.allocated_bytes == before - 4096


FORBIDDEN = {
    "synchronize": (900, lambda kit, stream, other, x: stream.synchronize()),
    "query": (900, lambda kit, stream, other, x: stream.query()),
    "synchronize another": (900, lambda kit, stream, other, x: other.synchronize()),
    "synchronize the device": (900, lambda kit, stream, other, x: kit.device.synchronize()),
    "allocate": (900, lambda kit, stream, other, x: kit.device.allocate(1)),
    "allocate pinned": (900, lambda kit, stream, other, x: kit.device.allocate(1, pinned=True)),
    "read": (906, lambda kit, stream, other, x: x.numpy()),
    "write": (906, lambda kit, stream, other, x: x.write(numbers(1))),
    "query an event": (907, lambda kit, stream, other, x: stream.record().query()),
    "synchronize an event": (907, lambda kit, stream, other, x: stream.record().synchronize()),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_forbidden_call_invalidates_the_capture_and_nothing_else(kit, stream, other, name):
    x, (code, call) = kit.ints([1]), FORBIDDEN[name]
    graph = stream.begin_capture()
    with raises(code):
        call(kit, stream, other, x)
    assert stream.capture_status == "invalidated"
    for later in (lambda: stream.fill(x, 0), stream.record, stream.end_capture):
        with raises(901):
            later()
    with raises(400):
        graph.instantiate()
    assert_usable(kit, stream, other)


@pytest.mark.parametrize(
    "mode, thread_mode, own_thread, allowed",
    [
        ("global", "global", True, False), ("global", "global", False, False),
        ("global", "thread_local", True, False), ("global", "thread_local", False, True),
        ("global", "relaxed", True, True), ("thread_local", "global", True, False),
        ("thread_local", "global", False, True), ("relaxed", "global", True, True),
    ],
)  # fmt: skip
def test_defect_10_the_modes_decide_who_may_allocate(kit, mode, thread_mode, own_thread, allowed):
    def allocate():
        try:
            with thread_capture_mode(thread_mode):
                kit.device.allocate(1)
        except errors.CaptureUnsupportedError:
            return False
        return True

    with kit.device.stream() as stream:
        stream.begin_capture(mode)
        assert (allocate() if own_thread else in_thread(allocate)) is allowed
        assert stream.capture_status == ("active" if allowed else "invalidated")


def test_blocking_calls_are_refused_even_in_a_relaxed_capture_of_another_thread(kit, stream):
    x = kit.ints([1])
    for call, code in ((x.numpy, 906), (kit.device.synchronize, 900)):
        with raises(901), stream.capture("relaxed"):
            assert in_thread(call).code == code


def test_a_mistake_on_a_fork_invalidates_the_whole_capture(kit, stream, other):
    with raises(901), stream.capture():
        other.wait(stream.record())
        with raises(900):
            other.query()
        assert stream.capture_status == "invalidated"
    assert_usable(kit, stream, other)


def test_the_capture_goes_on_after_an_end_on_the_wrong_stream_or_thread(stream, other):
    with stream.capture() as graph:
        other.wait(stream.record())
        with raises(903):
            other.end_capture()
        assert in_thread(stream.end_capture).code == 908
        stream.callback(int)
    assert len(graph.nodes) == 1
    graph = stream.begin_capture("relaxed")
    assert in_thread(stream.end_capture) is graph


def test_an_exception_in_the_block_discards_the_capture(kit, stream, other):
    with pytest.raises(ZeroDivisionError), stream.capture() as graph:
        other.wait(stream.record())
        raise ZeroDivisionError
    with raises(400):
        graph.clone()
    assert_usable(kit, stream, other)


def test_closing_a_stream_of_a_capture_leaves_the_rest_usable(kit, stream):
    origin = kit.device.stream()
    origin.begin_capture()
    stream.wait(origin.record())
    origin.close()
    assert_usable(kit, stream)


def test_nodes_added_by_hand_need_no_join_and_the_graph_waits_for_the_end(stream):
    with stream.capture() as graph:
        graph.add_empty()
        for call in (graph.instantiate, graph.clone, graph.close):
            with raises(401):
                call()
    assert len(graph.nodes) == 1


def test_defect_1_the_status_follows_the_capture(stream, other):
    statuses = [stream.capture_status]
    with stream.capture():
        statuses += stream.capture_status, other.capture_status
    assert [*statuses, stream.capture_status] == ["none", "active", "none", "none"]


def test_defects_1_and_8_the_default_stream_has_a_status_but_cannot_capture(fake):
    default = fake.device.stream(0)
    with raises(900):
        default.begin_capture()
    assert default.capture_status == "none"


def test_defect_2_a_bad_copy_or_fill_is_refused_and_the_capture_goes_on(kit, stream):
    x, cube = kit.ints([1, 2]), kit.ints(np.zeros((2, 3, 4)))
    with stream.capture() as graph:
        for call in (
            lambda: stream.copy(x, numbers(3)),
            lambda: stream.copy(cube[:, :2, :2], cube[:, 1:, 1:]),
            lambda: stream.fill(x, 1 << 40),
            lambda: stream.fill(cube[:, 3], 0),
        ):
            with raises(1):
                call()
        assert stream.capture_status == "active"
    assert graph.nodes == ()


def test_defects_3_and_4_a_captured_fill_of_rows_or_slices_keeps_its_element_size(kit, stream):
    expected = np.zeros((3, 4, 5), np.int32)
    cube = kit.ints(expected)
    with stream.capture() as graph:
        stream.fill(cube[0, 1:, 3:], 0x01020304)
        stream.fill(cube[1:, :2, 1:3], -7)
    graph.instantiate().launch(stream)
    expected[0, 1:, 3:], expected[1:, :2, 1:3] = 0x01020304, -7
    assert_array_equal(cube.numpy(), expected)


def test_defect_5_joined_means_that_every_leaf_is_in_the_frontier(stream, other):
    with stream.capture() as empty:
        other.wait(stream.record())
    empty.instantiate().launch(stream)
    with stream.capture() as two_leaves:
        other.wait(stream.record())
        other.callback(int)
        stream.callback(int)
        stream.wait(other.record())
    assert [node.dependencies for node in two_leaves.nodes] == [(), ()]
    with raises(904), stream.capture():
        stream.callback(int)
        other.wait(stream.record())
        other.callback(int)


def test_defect_6_a_failed_end_frees_the_streams_and_the_graph(kit, stream, other):
    before, x = kit.device.allocated_bytes, kit.device.allocate(512)
    graph = stream.begin_capture()
    other.wait(stream.record())
    other.fill(x, 0)
    x.close()
    with raises(904):
        stream.end_capture()
    assert kit.device.allocated_bytes == before
    with raises(400):
        graph.add_empty()
    assert_usable(kit, stream, other)


def test_defect_7_ending_without_a_capture_is_an_illegal_state(stream):
    with raises(401):
        stream.end_capture()


def test_defect_8_begin_checks_the_mode_and_never_restarts(stream):
    with raises(1):
        stream.begin_capture("local")
    with raises(901), stream.capture():
        with raises(401):
            stream.begin_capture()
        with raises(900):
            stream.query()
        with raises(401):
            stream.begin_capture()


def test_defect_9_an_earlier_capture_or_a_fork_gives_a_thread_no_right_to_end(kit, other):
    with kit.device.stream() as stream:
        with stream.capture():
            pass
        in_thread(stream.begin_capture)
        other.wait(stream.record())
        with raises(908):
            stream.end_capture()


def test_defect_11_a_wait_never_crosses_the_border_of_a_capture(kit, stream, other):
    third, early, outside = kit.device.stream(), stream.record(), other.record()
    with stream.capture() as first:
        for waiter, event in ((stream, early), (third, early), (stream, outside)):
            with raises(905):
                waiter.wait(event)
        with other.capture() as second:
            other.callback(int)
            with raises(902):
                other.wait(stream.record())
    assert (len(first.nodes), len(second.nodes)) == (0, 1)
    assert_usable(kit, stream, other, third)


def test_defect_12_recording_on_an_empty_frontier_forgets_the_earlier_nodes(kit, stream, other):
    event, third = kit.device.event(), kit.device.stream()
    with stream.capture() as graph:
        other.wait(stream.record())
        stream.callback(int)
        stream.record(event)
        other.record(event)
        third.wait(event)
        third.callback(float)
        stream.wait(third.record())
    assert graph.nodes[1].dependencies == ()
    third.wait(event)
    assert event.query() and third.capture_status == "none"


def test_defect_14_module_kernels_host_functions_and_2d_copies_are_captured(kit, stream, cpu, sim):
    grid, seen = kit.ints(np.zeros((3, 4))), []
    foreign = (cpu if kit.device.name.startswith("sim") else sim)["visit"]
    with stream.capture() as graph:
        stream.copy(grid[:, 1:3], np.ones((3, 2), np.int32))
        stream.launch(*kit.affine(grid[0], grid[0], 5, 0))
        stream.callback(seen.append, 1)
        with raises(1):
            stream.launch(foreign, 1, grid)
    graph.instantiate().launch(stream)
    assert (grid.numpy().tolist(), seen) == ([[0, 5, 5, 0], [0, 1, 1, 0], [0, 1, 1, 0]], [1])


STREAMS, BUFFERS = 3, 4
INDEX = st.integers(0, BUFFERS - 1)
STEP = st.tuples(
    st.integers(0, STREAMS - 1), st.sampled_from(["affine", "add", "copy", "fill"]), INDEX, INDEX
)


def issue(kit, streams, buffers, steps):
    """Each step waits only for those that it conflicts with, so a lost edge is a race."""
    origin, writer, readers = streams[0], {}, {index: [] for index in range(BUFFERS)}
    for stream in streams[1:]:
        stream.wait(origin.record())
    for number, (which, name, to, of) in enumerate(steps):
        stream, target, source = streams[which], buffers[to], buffers[of]
        for event in filter(None, [writer.get(to), writer.get(of), *readers[to]]):
            stream.wait(event)
        if name == "affine":
            stream.launch(*kit.affine(target, source, 3, number))
        elif name == "add":
            stream.launch(*kit.add(target, target, source))
        elif name == "copy":
            stream.copy(target[:20], source[20:40])
        else:
            stream.fill(target[5:30], number)
        writer[to], readers[to] = stream.record(), []
        readers[of].append(writer[to])
    for stream in streams[1:]:
        origin.wait(stream.record())


def reference(arrays, steps):
    for number, (_, name, to, of) in enumerate(steps):
        if name == "affine":
            arrays[to] = arrays[of] * np.int32(3) + np.int32(number)
        elif name == "add":
            arrays[to] += arrays[of]
        elif name == "copy":
            arrays[to, :20] = arrays[of, 20:40]
        else:
            arrays[to, 5:30] = number


@settings(
    max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(steps=st.lists(STEP, min_size=4, max_size=14))
def test_replaying_a_random_program_of_several_streams_equals_running_it(kit, steps):
    expected = numbers((BUFFERS, 41)) % 3
    streams = [kit.device.stream() for _ in range(STREAMS)]
    direct, replayed = kit.ints(expected), kit.ints(expected)
    with streams[0].capture() as graph:
        issue(kit, streams, replayed, steps)
    executable = graph.instantiate()
    for _ in range(2):
        issue(kit, streams, direct, steps)
        executable.launch(streams[0])
        reference(expected, steps)
    assert_array_equal(direct.numpy(), expected)
    assert_array_equal(replayed.numpy(), expected)
