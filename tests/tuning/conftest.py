import pytest

from redkiln.tuning import choices
from redkiln.tuning.database import Database


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    """Each test has its own, and few processes."""
    monkeypatch.setenv("REDKILN_TUNING_DB", str(tmp_path / "tuning.sqlite"))
    monkeypatch.setenv("REDKILN_WORKERS", "1")
    choices._note_once.cache_clear()
    return Database()
