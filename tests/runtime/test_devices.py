import dataclasses
import logging
import subprocess
import sys
import threading

import pytest
from runtime import double
from runtime.kit import Kit, numbers

from redkiln.core import targets
from redkiln.errors import DeviceError, InputError, TargetError
from redkiln.runtime import discovery, errors, open_device
from redkiln.runtime.drivers import hip_library
from redkiln.runtime.drivers.gpu import GpuDriver
from redkiln.system import topology


def test_each_device_describes_itself():
    cpu, sim = open_device(" CPU "), open_device("sim:GFX90A:xnack-")
    assert (cpu.name, cpu.target) == ("cpu", targets.host_target().name)
    assert (sim.name, sim.target, sim.compute_units) == ("sim:gfx90a", "sim:gfx90a", None)
    assert sim.can_run("sim:gfx90a") and not sim.can_run("gfx90a") and not cpu.can_run("sim:gfx90a")


@pytest.mark.parametrize("lacks", [(), ("hipGetDevicePropertiesR0600",)], ids=["HIP 6", "HIP 5"])
def test_hips_properties_are_read_in_the_layout_of_its_version(lacks):
    device = double.Hip(lacks).open()
    assert (str(device), device.compute_units) == ("hip:0 (Radeon Double, gfx1100:xnack-)", 96)


def test_an_older_cuda_gets_plain_edges_and_a_too_old_one_is_named():
    device = double.Cuda(["cuGraphAddDependencies_v2"]).open()
    assert (device.target, device.compute_units) == ("sm_90", 132) and device.can_run("sm_90:portable")
    assert not device.context.driver.api.has_pdl
    with pytest.raises(DeviceError, match="too old: it lacks cuGraphAddKernelNode_v2"):
        double.Cuda(["cuGraphAddKernelNode_v2"]).open()


@pytest.mark.parametrize("spec", ["gpu", "hip:", "cuda:-1", "cpu:0", "", None, 0])
def test_an_unknown_device_is_refused_with_the_choices(spec):
    with pytest.raises(InputError, match=r"auto, hip\[:N\], cuda\[:N\], cpu or sim"):
        open_device(spec)


def test_the_simulator_needs_a_known_gpu():
    for name in ("sim:gfx9999", "sim:cpu"):
        with pytest.raises(TargetError, match="gfx1100"):
            open_device(name)


def test_a_missing_gpu_is_refused_with_those_present(fake):
    with pytest.raises(DeviceError, match=f"no .*:3. Choose from {fake.device.name}"):
        GpuDriver(fake.device.context.driver.api, 3)


def test_another_librarys_current_device_is_left_alone(fake):
    fake.library.thread.context = 7
    assert fake.ints([1]).numpy().tolist() == [1]
    assert fake.library.thread.context == 7


def test_a_module_that_does_not_load_is_named_with_the_drivers_log(fake):
    with pytest.raises(errors.DriverError, match=r"kernel add cannot be loaded.*doubleError") as caught:
        fake.device.load(dataclasses.replace(fake.binaries["add"], code=b"nonsense"))
    assert caught.value.code == 200 and ("line 1; fatal" in str(caught.value)) == (
        fake.device.name == "cuda:0"
    )


def test_kernels_that_load_together_explain_a_failure_and_leave_nothing(fake):
    good, before = fake.binaries["add"], len(fake.library.objects)
    with pytest.raises(errors.DriverError, match=r"kernel add cannot be loaded.*doubleError"):
        fake.device.load_all([dataclasses.replace(good, code=b"nonsense")] * 2)
    assert len(fake.library.objects) == before
    fake.library.calls.clear()
    functions = fake.device.load_all([good, good])
    assert [function.binary for function in functions] == [good, good]
    assert fake.library.calls["library_load"] == 2 * (fake.device.name == "cuda:0")


@pytest.fixture
def libraries(machine, monkeypatch):
    """Of a made-up machine: a double of each library, or the reason why there is none."""
    found = {"hip": "HIP is broken.", "cuda": "No NVIDIA driver."}

    def gpu_api(kind):
        if isinstance(found[kind], str):
            raise DeviceError(found[kind])
        return found[kind].bind()

    monkeypatch.setattr(discovery, "_contexts", {})
    monkeypatch.setattr(discovery, "gpu_api", gpu_api)
    machine.write("dev/kfd")
    return found


def test_auto_says_why_it_chose_the_cpu(libraries, caplog):
    device = open_device("auto")
    assert device.name == "cpu" and "HIP is broken. No NVIDIA driver." in device.reason
    assert caplog.record_tuples == [("redkiln", logging.WARNING, f"Using {device.reason}")]


def test_auto_takes_a_gpu_that_the_bundle_serves(libraries):
    libraries.update(hip=double.Hip(), cuda=double.Cuda())
    assert open_device().name == "hip:0"
    assert discovery.choose_device(["sm_90", "gfx942"]).name == "cuda:0"
    assert "no code for hip:0" in discovery.choose_device(["gfx942"]).reason


@pytest.mark.parametrize(
    "radeons, built_for, chosen",
    [
        ([("gfx1036", 2), ("gfx1100", 96)], None, "hip:1"),
        ([("gfx1100", 96), ("gfx1036", 2), ("gfx1100", 96)], None, "hip:0"),
        ([("gfx1100", 96), ("gfx1036", 2)], ["gfx1036"], "hip:1"),
        ([("gfx1300", 128), ("gfx1201", 64)], None, "hip:1"),
        ([("gfx1036", 2)], None, "cuda:0"),
    ],
)
def test_auto_takes_the_strongest_usable_gpu_and_opens_no_other(libraries, radeons, built_for, chosen):
    libraries.update(hip=double.Hip(gpus=radeons), cuda=double.Cuda(gpus=[("sm_86", 28)]))
    assert discovery.choose_device(built_for).name == chosen
    assert sum(library.calls["stream_create"] for library in libraries.values()) == 1
    assert libraries["cuda"].calls["primary_context"] == (chosen == "cuda:0")


@pytest.mark.parametrize(
    "version, override, runs",
    [
        (100301, "10.3.0", True), (110003, "11.0.0", True), (110501, "11.0.0", True), (110504, "11.5.0", True),
        (90012, "9.0.0", True), (100100, "10.3.0", False), (100102, "10.3.0", False), (110000, "11.5.0", False),
        (110700, "11.0.0", False), (90000, "9.0.6", False), (90010, "9.0.8", False), (80003, "9.0.0", False),
        (110002, "11.0.0", True), (110002, "11.0.3", False),
    ],
)  # fmt: skip
def test_a_gpu_that_poses_as_one_whose_code_it_cannot_run_is_refused(
    libraries, machine, version, override, runs
):
    posed = topology.parse_override(override)
    machine.add_gpu(1, version, domain=0xFFFF)
    machine.setenv(HSA_OVERRIDE_GFX_VERSION=override)
    libraries["hip"] = double.Hip(gpus=[(posed, 60)])
    if runs:
        assert (open_device().target, discovery.present_chips()) == (posed, [posed])
        return
    assert open_device().name == "cpu"
    for attempt in (lambda: open_device("hip"), discovery.present_chips):
        with pytest.raises(DeviceError, match=f"pose as {posed}, whose code it cannot run. Unset it"):
            attempt()


def test_under_wsl_hip_names_the_chips(libraries, machine):
    (machine.root / "dev/kfd").rename(machine.root / "dev/dxg")
    libraries["hip"] = double.Hip()
    assert (discovery.present_chips(), open_device().name) == (["gfx1100"], "hip:0")


def test_programs_and_transfers_share_one_stream_on_hip():
    library = double.Hip()
    kit = Kit(library.open(), library)
    for plan in (kit.diamond(), kit.table(numbers(4)), kit.select()):
        kit.program(plan).run({"x": kit.ints([1, 2])})
    assert (library.calls["stream_create"], library.faults) == (1, [])


def test_a_wait_ends_with_its_own_work_though_the_stream_stays_busy(fake):
    stream, waits, later = fake.device.stream(), threading.Event(), threading.Event()
    record = fake.library.event_record

    def record_then_keep_busy(event, handle):
        record(event, handle)
        fake.library.queue(handle, lambda: later.wait(60))
        waits.set()

    fake.library.event_record = record_then_keep_busy
    stream.callback(waits.wait, 60)
    stream.synchronize()
    assert not stream.query()
    later.set()


def test_hip_is_looked_for_in_every_kind_of_installation(tmp_path, monkeypatch):
    places = [
        "site/torch/lib/libamdhip64.so",
        "site/_rocm_sdk_core/lib/libamdhip64.so.7",
        "own/lib/libamdhip64.so.6",
        "conda/lib/libamdhip64.so.6",
        "opt/rocm/lib/libamdhip64.so.6",
        "opt/rocm-6.10.0/lib/libamdhip64.so.6",
        "opt/rocm-6.9.1/lib64/libamdhip64.so.6",
        "opt/rocm-5.6.0/hip/lib/libamdhip64.so.5",
    ]
    for place in places:
        (tmp_path / place).parent.mkdir(parents=True)
        (tmp_path / place).touch()
    for name, folder in {"ROCM_PATH": "own", "CONDA_PREFIX": "conda", "REDKILN_SYSTEM_ROOT": ""}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.syspath_prepend(tmp_path / "site")
    found = hip_library.candidates()
    assert [path for path in found if path.startswith(str(tmp_path))] == [
        str(tmp_path / place) for place in places
    ]


def test_a_libstdcxx_clash_is_named_with_its_remedy(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(f"/lib/libstdc++.so.6: version `CXXABI_1.3.15' not found (required by {path})")

    (tmp_path / "libstdc++.so.6").touch()
    monkeypatch.setattr(hip_library.ctypes, "CDLL", refuse)
    monkeypatch.setenv("REDKILN_HIP_LIBRARY", str(tmp_path / "libamdhip64.so.6"))
    with pytest.raises(DeviceError, match=f"libstdc.. with CXXABI_1.3.15.*LD_LIBRARY_PATH={tmp_path}"):
        hip_library.load_hip()


def test_the_runtime_imports_no_compiler():
    script = """if True:
        import sys, redkiln.runtime, redkiln.runtime.drivers.gpu, redkiln.runtime.drivers.hip_library
        heavy = "onnx", "llvmlite", "redkiln.compiler", "redkiln.codegen.backends"
        print([name for name in heavy if name in sys.modules])
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
