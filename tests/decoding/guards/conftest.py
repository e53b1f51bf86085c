import pytest

from tests.decoding.guards.support import GuardMode


@pytest.fixture(params=[GuardMode(resumes, stream) for resumes in (False, True) for stream in (False, True)], ids=str)
def mode(request):
    return request.param
