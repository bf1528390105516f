import pytest

from tests.support.chat_models import open_codec


@pytest.fixture(scope="session")
def codec_of(shared_data):
    """Opens each stand-in model once."""
    opened = {}

    def codec(name):
        if name not in opened:
            opened[name] = open_codec(name, shared_data / "templates")
        return opened[name]

    yield codec
    for each in opened.values():
        each.close()
