"""A made-up machine in a folder: a home, a kernel's topology tree, and MIOpen's files."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass

import pytest

from redkiln import cli

GIB = 2**30
USER_FIND = "gfx1030_30.HIP.3_5_1_5454e9e2da.ufdb.txt"
USER_PERF = "gfx1030_30.HIP.3_5_1_5454e9e2da.udb.txt"
FIND_LINES = (
    "3-224-200-7x5-64-112-100-8-3x2-2x2-1x1-0-NCHW-FP16-F=GemmFwdRest:10.5,4096,miopenConvolutionFwdAlgoGEMM;"
    "ConvWinoFuryRxS<2-3>:9.25,0,miopenConvolutionFwdAlgoWinograd\n"
    "4-9-9-3x3-6-7-7-1-0x0-1x1-1x1-0-NCHW-FP32-F=ConvDirectNaiveConvFwd:2,0,miopenConvolutionFwdAlgoDirect\n"
)
_FOREIGN_PREFIXES = (
    "MIOPEN",
    "ROC",
    "HIP",
    "HSA",
    "AMD_",
    "CUDA_",
    "CONDA_PREFIX",
    "PYTORCH",
    "REDKILN",
    "LD_LIBRARY_PATH",
    "container",
    "KUBERNETES",
)


@dataclass
class Result:
    status: int
    out: str
    err: str


class Machine:
    def __init__(self, folder, monkeypatch):
        self.root, self.home = folder / "root", folder / "home"
        self.user_db = self.home / ".config/miopen"
        self.settings = self.home / "redkiln/rocm.json"
        self.nodes = self.root / "sys/class/kfd/kfd/topology/nodes"
        self.root.mkdir()
        self.home.mkdir()
        self.monkeypatch = monkeypatch
        for name in [name for name in os.environ if name.startswith(_FOREIGN_PREFIXES)]:
            monkeypatch.delenv(name)
        self.setenv(HOME=self.home, REDKILN_CONFIG_DIR=self.settings.parent, REDKILN_SYSTEM_ROOT=self.root)

    def setenv(self, **values):
        for name, value in values.items():
            self.monkeypatch.setenv(name, str(value))

    def write(self, path, content=""):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def add_node(self, node, banks=(), **properties):
        def lines(values):
            return "".join(f"{name} {value}\n" for name, value in values.items())

        self.write(self.nodes / f"{node}/properties", lines(properties))
        for index, (heap, size) in enumerate(banks):
            bank = {"heap_type": heap, "size_in_bytes": size}
            self.write(self.nodes / f"{node}/mem_banks/{index}/properties", lines(bank))

    def add_gpu(self, node, version, units=60, **properties):
        self.add_node(0, [(0, 64 * GIB)], cpu_cores_count=16, simd_count=0)
        usual = {"simd_per_cu": 2, "wave_front_size": 32, "vendor_id": 0x1002, "drm_render_minor": 127 + node}
        properties = usual | properties
        simds = units * properties["simd_per_cu"]
        self.add_node(node, [(1, 16 * GIB)], gfx_target_version=version, simd_count=simds, **properties)

    def saved(self):
        return json.loads(self.settings.read_text())["values"]

    def process(self, *arguments, **options):
        return subprocess.Popen([sys.executable, "-m", "redkiln", *map(str, arguments)], text=True, **options)


def sqlite_file(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def command(machine, monkeypatch, capsys):
    """Run `redkiln` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["redkiln", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        code = stop.value.code or 0
        result = Result(1, out, err + code) if isinstance(code, str) else Result(code, out, err)
        assert "internal error" not in result.err
        return result

    return run
