import json

import pytest
from rocm.machine import FIND_LINES, USER_FIND

from redkiln.rocm import catalogue, profiles
from redkiln.rocm.store import Config

FURY = "MIOPEN_DEBUG_AMD_WINOGRAD_FURY_RXS_F2X3"
HELD_BACK = "MIOPEN_DEBUG_CONV_DIRECT_OCL_FWD1X1"
ASSEMBLY = "MIOPEN_DEBUG_CONV_DIRECT_ASM_3X3U"


@pytest.mark.parametrize(
    "name, profile, chip, status",
    [
        ("CONV_IMPLICIT_GEMM_ASM_FWD_GTC_DLOPS_NCHWC", "RDNA2", "gfx1030", "yes"),
        ("CONV_IMPLICIT_GEMM_ASM_FWD_GTC_DLOPS_NCHWC", "RDNA2", "gfx1031", "no"),
        ("CONV_IMPLICIT_GEMM_ASM_FWD_GTC_DLOPS_NCHWC", "RDNA2", None, "some"),
        ("CONV_DIRECT_ASM_3X3U", "CDNA", "gfx90a", "yes"),
        ("CONV_DIRECT_ASM_3X3U", "CDNA", "gfx942", "no"),
        ("CONV_DIRECT_ASM_3X3U", "CDNA", "gfx950", "some"),
        ("AMD_WINOGRAD_MPASS_F3X4", "RDNA4", None, "no"),
        ("AMD_WINOGRAD_RAGE_RXS_F2X3", "CDNA", "gfx942", "newer"),
        ("AMD_WINOGRAD_FURY_RXS_F2X3", "RDNA3", "gfx1103", "opt-in"),
        ("AMD_MP_BD_WINOGRAD_F2X3", "CDNA", "gfx90a", "no"),
        ("CONV_MLIR_IGEMM_FWD", "Vega", "gfx900", "no"),
    ],
)
def test_standing_follows_miopens_architecture_tests(name, profile, chip, status):
    solver = catalogue.lookup(f"MIOPEN_DEBUG_{name}")
    found = profiles.standing(solver, Config(profile=profile, chip=chip))
    assert found.status == status
    assert bool(found.reason) == (status != "yes")


def test_lifting_the_legacy_gate_matters_only_where_it_was_shut():
    lifted = {"MIOPEN_DEBUG_ENABLE_DEPRECATED_SOLVERS": "1"}
    solver = catalogue.lookup(ASSEMBLY)
    assert profiles.standing(solver, Config(lifted, "CDNA", "gfx942")).status == "unknown"
    assert profiles.standing(solver, Config(lifted, "RDNA2")).status == "no"


@pytest.mark.parametrize("profile", catalogue.GENERATIONS)
def test_a_profile_keeps_other_settings_and_forces_no_solver(machine, command, profile):
    own = {"MIOPEN_FIND_MODE": "3", "MIOPEN_LOG_LEVEL": "5", "MIOPEN_DEBUG_CONV_FFT": "0"}
    command("rocm", "set", *(f"{name}={value}" for name, value in own.items()))
    assert command("rocm", "profile", profile.lower()).status == 0
    assert machine.saved() == own


def test_a_profile_drops_what_does_not_suit_it_and_says_why(machine, command):
    command("rocm", "set", f"{HELD_BACK}=1", f"{ASSEMBLY}=1")
    before = machine.settings.read_text()
    preview = command("rocm", "profile", "RDNA2", "--dry-run").out
    assert machine.settings.read_text() == before
    for out in preview, command("rocm", "profile", "RDNA2").out:
        assert f"{HELD_BACK}: 1 (on) -> unset. MIOpen holds it back on RDNA2" in out
        assert f"{ASSEMBLY}: 1 (on) -> unset. MIOpen uses it on gfx908, gfx90a, Vega, but not on RDNA2" in out
    assert machine.saved() == {"MIOPEN_FIND_MODE": "2"}
    assert f"{FURY} = unset [unavailable]" in command("rocm", "show", "--unavailable").out


def test_the_next_profile_takes_back_only_what_the_last_one_gave(machine, command):
    command("rocm", "profile", "RDNA4")
    command("rocm", "profile", "CDNA")
    assert machine.saved() == {}
    command("rocm", "profile", "RDNA4")
    command("rocm", "set", "MIOPEN_FIND_MODE=2")
    command("rocm", "profile", "CDNA")
    assert machine.saved() == {"MIOPEN_FIND_MODE": "2"}


@pytest.mark.parametrize(
    "environ, profile, chip",
    [
        ({}, "RDNA4", "gfx1201"),
        ({"HIP_VISIBLE_DEVICES": "0"}, "RDNA3", "gfx1103"),
        ({"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, "RDNA2", "gfx1030"),
        ({"MIOPEN_DEVICE_ARCH": "gfx90a:xnack-"}, "CDNA", "gfx90a"),
    ],
)
def test_auto_takes_the_chip_that_miopen_will_see(machine, command, environ, profile, chip):
    machine.add_gpu(1, 110003, units=12)
    machine.add_gpu(2, 120001, units=64)
    machine.setenv(**environ)
    command("rocm", "profile", "auto")
    saved = json.loads(machine.settings.read_text())
    assert (saved["profile"], saved["chip"]) == (profile, chip)
    assert saved["values"].get(FURY) == ("0" if chip == "gfx1103" else None)


def test_auto_reads_database_names_where_there_is_no_tree(machine, command):
    assert "No AMD GPU was detected" in command("rocm", "profile", "auto").err
    machine.write(machine.user_db / USER_FIND, FIND_LINES)
    command("rocm", "set", f"{ASSEMBLY}=0")
    out = command("rocm", "profile", "auto").out
    assert "Profile RDNA2, for gfx1030" in out
    assert "redkiln rocm db delete --kind find" in out


@pytest.mark.parametrize("version, chip", [(100100, "gfx1010"), (120500, "gfx1250")])
def test_a_chip_with_no_profile_is_refused_by_name(machine, command, version, chip):
    machine.add_gpu(1, version)
    assert f"No profile covers {chip}" in command("rocm", "profile", "auto").err
