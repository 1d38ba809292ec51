"""StableHLO files, for `compile`, `run` and `build`."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import redkiln

FEED = {"x": np.arange(8, dtype=np.float32).reshape(2, 4) / 9, "y": np.float32([1, -2, 3, 0.5])}


def function(x, y):
    return jax.scipy.special.erf(x * y), jax.lax.top_k(jnp.arcsin(x), 2)[0].reshape(-1)


def assert_right(outputs, feed=FEED):
    assert list(outputs) == ["result0", "result1"]
    for ours, theirs in zip(outputs.values(), function(**feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.fixture(scope="module")
def exported():
    return jax.export.export(jax.jit(function))(*FEED.values())


FORMS = {
    "text": lambda exported: exported.mlir_module().encode(),
    "windows text": lambda exported: exported.mlir_module().replace("\n", "\r\n").encode("utf-16"),
    "portable": lambda exported: exported.mlir_module_serialized,
    "serialized": lambda exported: exported.serialize(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_known_by_its_content(exported, form, tmp_path, device):
    (path := tmp_path / "model").write_bytes(FORMS[form](exported))
    assert_right(redkiln.compile(path, device).run(FEED))


def test_inputs_without_names_are_numbered(exported, device):
    program = redkiln.compile(jax.jit(function).lower(*FEED.values()).as_text().encode(), device)
    assert_right(program.run({"arg0": FEED["x"], "arg1": FEED["y"]}))
    assert redkiln.compile(exported, device).signature.inputs[0].name == "x"


def test_open_dimensions_come_from_the_inputs(device):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), np.float32)
    program = redkiln.compile(jax.export.export(jax.jit(function))(rows, FEED["y"]), device)
    for count in (2, 1):
        feed = FEED | {"x": FEED["x"][:count]}
        assert_right(
            program.run(dict(zip((p.name for p in program.signature.inputs), feed.values(), strict=True))),
            feed,
        )


@pytest.mark.parametrize("form", ["text", "portable", "serialized"])
def test_a_file_that_is_cut_short_is_refused(exported, form):
    whole = bytes(FORMS[form](exported))
    with pytest.raises(redkiln.Error):
        redkiln.compile(whole[: len(whole) // 2], "cpu")


@pytest.mark.ci
def test_the_commands_take_a_module_and_its_bundle_needs_no_jax(exported, tmp_path):
    def command(*words, before=""):
        code = f"import sys; {before}from redkiln.cli import main; main()"
        subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, check=True)

    (tmp_path / "f.mlir").write_text(exported.mlir_module())
    np.savez(tmp_path / "in.npz", **FEED)
    command("build", "f.mlir", "--target", "gfx1030,cpu")
    for name, before in (("f.mlir", ""), ("f.rkb", "sys.modules['jax'] = None; ")):
        command(
            "run", name, "--device", "cpu", "--inputs", "in.npz", "--output", f"{name}.npz", before=before
        )
        assert_right(dict(np.load(tmp_path / f"{name}.npz")))
