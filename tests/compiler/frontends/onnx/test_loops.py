"""Loops that may take no iteration or whose shapes change, and branches whose results differ in form."""

import numpy as np
import pytest
from onnx_harness import DEVICES, agree, noise, parse, runner

import redkiln

pytestmark = pytest.mark.parametrize("device", ["graph", *DEVICES])


def test_a_loop_of_no_iterations_checks_nothing(device):
    text = """(float[5] x, int64[20] k, bool[20] a, int64 count) => (y) {
        kept = Compress (start, a)
        y = Loop (count, "", start) <body = b (int64 i, bool c, float[20] v) => (bool d, float[20] w) {
            d = Identity (c)
            picked = Gather (x, k)
            square = Reshape (kept, four)
            total = ReduceSum (square)
            u = Add (v, picked)
            w = Add (u, total)
        }>
    }"""
    model = parse(text, start=noise(20), four=[2, 2])

    def feed(largest, kept, count):
        return {
            "x": noise(5),
            "k": np.arange(20) % largest,
            "a": np.arange(20) < kept,
            "count": np.array(count),
        }

    agree(model, feed(20, 4, 0), feed(5, 3, 0), feed(5, 4, 2), feed(20, 0, -1), device=device)
    with pytest.raises(redkiln.Error, match="out of range"):
        runner(model, device)(feed(20, 4, 1))


def test_a_loop_over_the_rows_of_an_empty_input(device):
    text = """(float[n, 2] x) => (total, rows) {
        shape = Shape (x)
        count = Gather (shape, zero)
        total, rows = Loop (count, "", start) <
            body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] row) {
            d = Identity (c)
            row = Gather (x, i)
            w = Add (v, row)
        }>
    }"""
    agree(parse(text, zero=0, start=noise(2)), *({"x": noise(n, 2)} for n in (0, 3, 1)), device=device)


def test_a_body_need_not_fit_the_shapes_that_never_enter_it(device):
    text = """(float[n] x, int64 count) => (y) {
        y = Loop (count, "", start) <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] w) {
            d = Identity (c)
            w = Add (v, x)
        }>
    }"""
    model = parse(text, start=noise(3))
    agree(model, {"x": noise(5), "count": np.array(0)}, device=device)
    with pytest.raises(redkiln.Error, match="cannot broadcast"):
        runner(model, device)({"x": noise(5), "count": np.array(1)})


@pytest.mark.parametrize("condition", ["Greater (i, one)", "Equal (size, whole)"])
def test_a_branch_in_a_loop_need_not_fit_unless_it_is_taken(device, condition):
    """The second condition is the same in every iteration, so a part of the branch moves out of the loop."""
    text = """(float[20] x, bool[20] a, int64 count) => (y) {
        kept = Compress (x, a)
        size = Size (kept)
        y = Loop (count, "", x) <body = b (int64 i, bool c, float[20] v) => (bool d, float[20] w) {
            d = Identity (c)
            late = CONDITION
            w = If (late) <
                then_branch = t () => (r) {
                    square = Reshape (kept, four)
                    s = ReduceSum <keepdims = 0> (square)
                    r = Mul (v, s)
                },
                else_branch = e () => (r) { r = Neg (v) }
            >
        }>
    }"""
    feeds = [{"x": noise(20), "a": np.arange(20) < n, "count": np.array(c)} for n, c in ((3, 2), (4, 3))]
    agree(parse(text.replace("CONDITION", condition), one=1, whole=4, four=[2, 2]), *feeds, device=device)


def test_the_body_ends_a_loop_with_no_first_condition_and_sets_the_counters_rank(device):
    text = """(float[2] x) => (y, counters) {
        y, counters = Loop (ten, "", x) <body = b (int64[1] i, bool c, float[2] v) => (bool d, float[2] w, j) {
            w = Add (v, v)
            total = ReduceSum <keepdims = 0> (w)
            d = Less (total, bound)
            j = Identity (i)
        }>
    }"""
    feeds = [{"x": np.float32([1, 2]) * scale} for scale in (1, 1e-9, 50)]
    agree(parse(text, ten=10, bound=np.float32(20)), *feeds, device=device)


def test_carried_values_grow_and_shrink_until_the_data_ends_the_loop(device):
    text = """(float[1, 20] x, int64 most) => (seen, left, sizes) {
        line = Reshape (x, flat)
        seen, left, sizes = Loop (most, yes, none, line) <body = b
            (int64 i, bool c, float[2, ?] all, float[?] rest) => (bool d, float[2, ?] more, float[?] fewer, int64 n) {
            mean = ReduceMean (rest)
            above = Greater (rest, mean)
            fewer = Compress (rest, above)
            total = ReduceSum (all)
            part = Add (fewer, total)
            scaled = Mul (part, column)
            more = Concat <axis = 1> (all, scaled)
            n = Size (fewer)
            d = Greater (n, one)
        }>
    }"""
    constants = {"none": noise(2, 0), "column": noise(2, 1), "flat": [-1], "yes": True, "one": 1}
    feeds = [{"x": noise(1, 20, seed=most), "most": np.array(most)} for most in (9, 1, 0, 2)]
    agree(parse(text, **constants), *feeds, device=device)


def test_a_loop_whose_shapes_change_inside_another(device):
    text = """(float[2] x, int64 count) => (totals) {
        totals = Loop (count, "") <body = a (int64 i, bool c) => (bool d, float total) {
            d = Identity (c)
            long = Loop (count, "", x) <body = b (int64 j, bool e, float[?] v) => (bool f, float[?] w) {
                f = Identity (e)
                u = Sin (v)
                w = Concat <axis = 0> (u, v)
            }>
            step = Cast <to = 1> (i)
            shifted = Add (long, step)
            total = ReduceSum <keepdims = 0> (shifted)
        }>
    }"""
    agree(parse(text), *({"x": noise(2), "count": np.array(n)} for n in (3, 0, 1)), device=device)


def test_rows_whose_extents_an_iteration_finds_must_be_equal(device):
    text = """(float[6] x, int64 count) => (pairs) {
        pairs = Loop (count, "") <body = b (int64[1] i, bool c) => (bool d, float[?] pair) {
            d = Identity (c)
            end = Add (i, two)
            pair = Slice (x, i, end)
        }>
    }"""
    model = parse(text, two=[2])
    agree(model, *({"x": noise(6), "count": np.array(n)} for n in (5, 1, 0)), device=device)
    with pytest.raises(redkiln.Error, match="unequal shapes"):
        runner(model, device)({"x": noise(6), "count": np.array(6)})


def test_branches_that_differ_in_rank_axes_and_the_length_of_a_sequence(device):
    text = """(float[2, 3] x) => (y, sums, joined) {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater (total, zero)
        u, axes, items = If (positive) <
            then_branch = a () => (r, k, s) {
                r = Unsqueeze (x, first)
                k = Identity (last)
                s = SequenceConstruct (x, x)
            },
            else_branch = b () => (r, k, s) { r = Neg (x) k = Identity (first) s = SequenceConstruct (x) }
        >
        y = Relu (u)
        sums = ReduceSum (u, axes)
        joined = ConcatFromSequence <axis = 0> (items)
    }"""
    x = abs(noise(2, 3))
    agree(parse(text, zero=np.float32(0), first=[0], last=[-1]), {"x": x}, {"x": -x}, device=device)
