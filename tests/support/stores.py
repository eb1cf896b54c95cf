"""Import `either_store` to run a module's tests on SQLite and on PostgreSQL."""

import pytest
from postgres import postgres_server, postgres_url

__all__ = ["either_store", "postgres_server", "postgres_url"]


@pytest.fixture(params=["sqlite", "postgres"])
def either_store(request, isolated, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("PLAINLOOP_STORE", request.getfixturevalue("postgres_url"))
