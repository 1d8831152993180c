import pytest

from features.conftest import featured  # noqa: F401
from unijob._dashboard import readings, receipts


@pytest.fixture(autouse=True)
def patient_pages(monkeypatch):
    """On a busy machine too, a page waits for its readings and its action, and shows no earlier reading."""
    monkeypatch.setattr(readings, "PATIENCE", 60)
    monkeypatch.setattr(readings, "_QUICK", 60)
    monkeypatch.setattr(receipts, "PATIENCE", 60)
