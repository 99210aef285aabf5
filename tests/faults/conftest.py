import pytest

from testkit.fixtures import fleet, redis, s3, s3_store  # noqa: F401
from testkit.fleet import check_answers, essence, prompts, quiet_run


class Trial:
    """A job to disturb. Its last line waits at a gate, so no fault can come too late."""

    requests = (*prompts(120, special={7: "!fail context_length_exceeded", 120: "!gate end"}), "{")

    def __init__(self, workers, quiet):
        self._fleet = workers
        self.quiet = quiet
        self.id = workers.submit(self.requests, shard_size=30)

    def ends_as_if_undisturbed(self):
        self._fleet.open_gate("end")
        records = self._fleet.finish(self.id)
        check_answers(records, self.requests)
        assert essence(records) == self.quiet
        assert self._fleet.client.status(self.id).status == "completed"


@pytest.fixture(scope="session")
def quiet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiet")
    (folder / "end").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ECHO_HUB", str(folder))
        return quiet_run(Trial.requests, folder)


@pytest.fixture
def trial(fleet, quiet):  # noqa: F811
    return Trial(fleet, quiet)
