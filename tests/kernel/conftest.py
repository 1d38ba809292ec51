import os

import pytest

from redkiln.runtime import open_device

# A device that was asked for is tested alone.
DEVICES = [os.environ["REDKILN_TEST_DEVICE"]] if "REDKILN_TEST_DEVICE" in os.environ else []


@pytest.fixture(params=DEVICES or ["cpu", "sim:gfx1100", "sim:gfx942"])
def device(request):
    return open_device(request.param)


@pytest.fixture
def native_device():
    return open_device(DEVICES[0] if DEVICES else "cpu")
