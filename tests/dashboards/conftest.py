from tests.service.conftest import site  # noqa: F401
