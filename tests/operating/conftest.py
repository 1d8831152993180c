from features.conftest import featured  # noqa: F401
