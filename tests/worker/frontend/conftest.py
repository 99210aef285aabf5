import pytest

from testkit.asking import Puppet
from testkit.models import tiny_model
from testkit.vocabularies import with_hermes_template, with_sentencepiece


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return Puppet(tiny_model(tmp_path_factory.mktemp("plain")))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return Puppet(with_sentencepiece(tiny_model(tmp_path_factory.mktemp("sentencepiece"))))


@pytest.fixture(scope="session", params=[True, False], ids=["tags as tokens", "tags as text"])
def hermes(request, tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("hermes"), max_position_embeddings=4096)
    return Puppet(with_hermes_template(folder, request.param))
