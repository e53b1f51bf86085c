from tests.cli.support import command_fixture  # noqa: F401
