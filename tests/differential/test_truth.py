"""The float64 reference excuses rounding, and nothing else."""

import numpy as np
import pytest
from differential.case import Case
from differential.compare import difference, examine


@pytest.mark.parametrize("seed", [109265, 110191, 115664, 116338])
def test_terms_that_cancel_are_judged_in_float64(seed):
    assert examine(seed, ["cpu"], 0) is None


def test_a_cancelling_sum_may_be_rounded_but_not_wrong():
    case = Case(0, 1, np.dtype(np.float32), "model")
    half = case.noise(2000)
    terms = case.numbers.permutation(np.concatenate([half, -half]))
    total = case.ReduceSum(case.input([4000], make=lambda *_: terms))
    case.outputs = [total.name]

    def passes(value):
        return difference(case, total, 0, np.float32([value])) is None

    assert passes(0) and passes(np.cumsum(terms)[-1]) and passes(np.cumsum(terms[::-1])[-1])
    assert not passes(np.sort(abs(terms))[40])  # A term is lost, though a very small one.
    assert not passes(np.cumsum(terms, dtype=np.float16)[-1])
    assert not passes(np.nan)
