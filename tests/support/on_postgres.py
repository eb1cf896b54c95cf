"""Makes PostgreSQL the default store of any tests: pytest -p on_postgres"""

import pytest
from postgres import postgres_server, postgres_url  # noqa: F401


@pytest.fixture(autouse=True)
def default_store(isolated, postgres_url, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PLAINLOOP_STORE", postgres_url)
