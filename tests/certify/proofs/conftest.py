from tests.certify.search.conftest import pool  # noqa: F401
