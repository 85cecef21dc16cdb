import pytest

BACK_ENDS = ("lmdb", "sqlite", "postgres")

on_postgres_too = pytest.mark.parametrize(
    "store", ["lmdb", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)
