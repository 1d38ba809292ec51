"""The cost model picks one config for each problem, so a seeded sample covers the others."""

import random

import pytest
from models import check
from template_cases import CASES

from redkiln.templates.attention import Attention
from redkiln.templates.cpu_matmul import CpuMatmul
from redkiln.templates.matmul import Matmul
from redkiln.templates.rows import Rows
from redkiln.templates.window import SlidingWindow

NAMES = [
    "matmul_weights", "matmul_deep", "matmul_computed_operands", "conv_residual", "conv_stem",
    "attention_masked", "layer_norm", "statistics_of_columns", "depthwise",
]  # fmt: skip


def draw_configs(monkeypatch, tmp_path, seed, prefer=lambda config: True):
    monkeypatch.setenv("REDKILN_CACHE_DIR", str(tmp_path))
    draw, chosen = random.Random(seed), []
    for template in (Matmul, CpuMatmul, Attention, Rows, SlidingWindow):

        def configs(self, original=template.configs):
            options = original(self)
            chosen.append(draw.choice([config for config in options if prefer(config)] or options))
            return chosen[-1:]

        monkeypatch.setattr(template, "configs", configs)
    return chosen


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.ci) for seed in (1, 2, 3))])
@pytest.mark.parametrize("where", [None, "sim:gfx1100", "sim:gfx942", "sim:gfx1030", "sim:sm_90"])
@pytest.mark.parametrize("name", NAMES)
def test_any_config_is_right(name, where, seed, device, monkeypatch, tmp_path):
    chosen = draw_configs(monkeypatch, tmp_path, f"{name}{where}{seed}")
    check(*CASES[name][1](), where or device, "fp16")
    assert chosen


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NAMES[1:5])
def test_group_products_are_right(name, seed, device, monkeypatch, tmp_path):
    where = device if device.startswith("cuda") else "sim:sm_90"
    chosen = draw_configs(
        monkeypatch, tmp_path, f"{name}{seed}", lambda config: getattr(config, "grouped", 0)
    )
    program = check(*CASES[name][1](), where, "fp16")
    assert any(config.grouped for config in chosen) == program.device.target.endswith("sm_90")
