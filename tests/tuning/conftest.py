import sys
from typing import NamedTuple

import pytest

from redkiln import cli
from redkiln.tuning import choices
from redkiln.tuning.database import Database


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    """Each test has its own, and few processes."""
    monkeypatch.setenv("REDKILN_TUNING_DB", str(tmp_path / "tuning.sqlite"))
    monkeypatch.setenv("REDKILN_WORKERS", "1")
    monkeypatch.setenv("REDKILN_THREADS", "1")
    choices._note_once.cache_clear()
    return Database()


class Result(NamedTuple):
    status: int | str  # an error's message stands for 1
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["redkiln", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert "internal error" not in str(stop.value.code)
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run
