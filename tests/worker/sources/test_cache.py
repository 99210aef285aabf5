"""The cache keeps within its bound, and never at the cost of a model in use."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchmill.worker.engine.settings import MachineOptions
from batchmill.worker.errors import DiskFull, ModelUnavailable
from batchmill.worker.serving import engine_server
from batchmill.worker.serving.interface import PinnedModel
from batchmill.worker.sources import base_of, fetch, pin, pin_with_base
from batchmill.worker.sources import cache as model_cache
from testkit.adapters import plain_adapter
from testkit.models import tiny_model
from testkit.services import eventually

WEIGHTS = "model.safetensors"


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def room_for(model, monkeypatch):
    return lambda count: monkeypatch.setenv("BATCHMILL_CACHE_GB", str(count * size_of(model) / 1e9))


@pytest.fixture
def on_hub(hub, model):
    def publish(name, folder=model):
        hub.publish(f"org/{name}", folder)
        return f"org/{name}"

    return publish


@pytest.fixture
def on_s3(s3, s3_store, model):
    def publish(name):
        for path in model.iterdir():
            s3.put(f"{s3_store}/{name}/{path.name}", path.read_bytes())
        return f"{s3_store}/{name}"

    return publish


def use(name):
    with ExitStack() as holds:
        return fetch(name, pin_with_base(name), holds=holds)


def stand_in(name, size=1000):
    with ExitStack() as holds:
        model_cache.hold(folder := model_cache.folder_of("s3", {"name": name}), holds)
        (folder / WEIGHTS).write_bytes(bytes(size))
    return folder


def test_the_least_recently_used_goes_whatever_its_source(on_s3, on_hub, room_for, model, cache):
    room_for(2.5)
    names = on_s3("a"), on_hub("b"), on_s3("c")
    a, b, _, c = map(use, [*names[:2], names[0], names[2]])
    assert [folder.exists() for folder in (a, b, c)] == [True, False, True]
    assert size_of(cache) < 2.5 * size_of(model)
    assert (use(names[1]) / WEIGHTS).read_bytes() == (model / WEIGHTS).read_bytes()
    assert [folder.exists() for folder in (a, c)] == [False, True]


def test_another_process_holds_its_model_until_it_dies(on_s3, room_for, caplog):
    code = "import sys; from batchmill.worker.sources import fetch, pin\n"
    code += "print(fetch(sys.argv[1], pin(sys.argv[1])), flush=True); input()"
    command, pipe = [sys.executable, "-P", "-c", code, on_s3("a")], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as other:
        theirs = other.stdout.readline().strip()
        room_for(0.5)
        model_cache.trim()
        assert WEIGHTS in os.listdir(theirs)  # noqa: PTH208
        assert "models in use exceed BATCHMILL_CACHE_GB" in caplog.text
        other.kill()
    model_cache.trim()
    assert not os.path.exists(theirs)  # noqa: PTH110


def test_an_adapter_holds_its_base_and_its_links_go_with_it(
    on_hub, room_for, model, cache, tmp_path
):
    room_for(0)
    adapter = on_hub("lora", plain_adapter(tmp_path / "lora", on_hub("base")))
    with ExitStack() as holds:
        joined = fetch(adapter, pin_with_base(adapter), holds=holds)
        model_cache.trim()
        assert (joined / WEIGHTS).read_bytes() == (model / WEIGHTS).read_bytes()
    model_cache.trim()
    assert [*cache.glob("hub/*"), *cache.glob("joined-1/*")] == []


def test_a_download_that_was_given_up_is_held_until_it_ends(hub, on_hub, room_for, cache):
    room_for(0)
    name, began, go_on = on_hub("a"), threading.Event(), threading.Event()
    hub.before_sending = lambda file, data: (
        (file != WEIGHTS or began.set() or go_on.wait(60)) and data
    )
    with pytest.raises(ModelUnavailable, match="stopped waiting"), ExitStack() as holds:
        fetch(name, pin(name), give_up=began.is_set, holds=holds)
    model_cache.trim()
    assert list(cache.rglob("config.json"))
    go_on.set()
    eventually(lambda: model_cache.trim() or not list(cache.glob("hub/*")))


def test_the_hubs_own_cache_serves_and_is_left_as_it_is(hub, on_hub, room_for, tmp_path, cache):
    shared = use(on_hub("a"))
    before = sorted((tmp_path / "hub").rglob("*"))
    room_for(0)
    ours = use(on_hub("b"))
    hub.status = 503
    assert (use("org/a"), use("org/b"), ours.is_relative_to(cache)) == (shared, ours, True)
    model_cache.trim()
    assert (sorted((tmp_path / "hub").rglob("*")), ours.exists()) == (before, False)


def test_only_what_we_put_there_is_deleted(room_for, cache, tmp_path):
    ours, released = stand_in("a"), stand_in("b")
    (released / ".in-use").rename(released / ".listing-1.json")
    killed = stand_in("c").rename(cache / "s3/.evicted-0123456789ab")
    elsewhere = stand_in("d").rename(tmp_path / "elsewhere")
    (ours / "link").symlink_to(elsewhere)
    (cache / "s3" / ("a" * 64)).symlink_to(elsewhere)
    others = [cache / name / "file" for name in ("triton", "s3/mine", "s3/" + "b" * 64)]
    for path in others:
        path.parent.mkdir()
        path.write_text("keep")
    room_for(0)
    model_cache.trim()
    assert not any(folder.exists() for folder in (ours, released, killed))
    assert all(path.exists() for path in (*others, elsewhere / WEIGHTS))


def test_a_full_disk_evicts_only_if_that_helps(cache, monkeypatch):
    folders = [stand_in(name) for name in "abc"]
    for age, folder in enumerate(folders):
        os.utime(folder / ".in-use", (age, age))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3000 - size_of(cache)))
    with pytest.raises(DiskFull):
        model_cache.make_room(cache, "weights", 1600)
    assert all(folder.exists() for folder in folders)
    model_cache.make_room(cache, "weights", 900)
    assert [folder.exists() for folder in folders] == [False, False, True]


def test_a_disk_with_no_room_even_for_a_folder_evicts(on_s3, cache, monkeypatch):
    unused, mkdir = stand_in("unused", size=1 << 16), Path.mkdir

    def mkdir_if_room(path, *options, **named):
        if unused.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        mkdir(path, *options, **named)

    name = on_s3("a")
    monkeypatch.setattr(Path, "mkdir", mkdir_if_room)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if unused.exists() else 1 << 40)
    )
    assert (use(name) / WEIGHTS).exists()


def test_a_cached_folder_that_is_named_as_a_model_is_held(on_hub, room_for, tmp_path):
    room_for(2)
    (link := tmp_path / "link").symlink_to(use(on_hub("a")))
    room_for(0)
    with ExitStack() as holds:
        fetch(str(link), pin(str(link)), holds=holds)
        model_cache.trim()
        assert (link / WEIGHTS).exists()
    model_cache.trim()
    assert not link.exists()


def test_a_holder_never_loses_a_race_with_eviction(room_for):
    room_for(0)
    folder = model_cache.folder_of("s3", {})

    def use_and_evict(number):
        with ExitStack() as holds:
            model_cache.hold(folder, holds)
            (folder / str(number)).write_text("mine")
            model_cache.trim()
            assert (folder / str(number)).read_text() == "mine"
        model_cache.trim()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(use_and_evict, range(200)))


@pytest.mark.parametrize("limit", ["bound", "disk"])
def test_a_worker_holds_the_model_that_it_has_loaded_and_no_other(
    on_s3, room_for, model, cache, monkeypatch, limit
):
    class Supervisor:
        def __init__(self, *_):
            self.close = lambda: None

        def load(self, load, give_up, confirm_files):
            confirm_files()
            loaded.append(load.folder)
            return SimpleNamespace(device="cpu")

    def make_room(folder, name, size):
        real_make_room(folder, name, size)
        assert size_of(cache) + size < 1.5 * size_of(model)

    room, loaded, real_make_room = 2.5 * size_of(model), [], model_cache.make_room
    monkeypatch.setattr(engine_server, "Supervisor", Supervisor)
    monkeypatch.setattr(model_cache, "make_room", make_room)
    room_for(1.5)
    if limit == "disk":
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(free=int(room) - size_of(cache))
        )
        monkeypatch.delenv("BATCHMILL_CACHE_GB")
    server = engine_server.EngineServer(MachineOptions(device="cpu"))
    for name in on_s3("a"), on_s3("b"):
        base_of(name, pin(name), None)
        server.load(PinnedModel(name, pin(name), None, None, None), lambda: False)
    assert [(folder / WEIGHTS).exists() for folder in loaded] == [False, True]
    server.close()
    room_for(0)
    model_cache.trim()
    assert not loaded[1].exists()


@pytest.mark.parametrize("text", ["20GB", "-1", "nan", "inf"])
def test_a_bad_bound_is_named_and_fails_no_line(on_hub, monkeypatch, text):
    monkeypatch.setenv("BATCHMILL_CACHE_GB", text)
    with pytest.raises(ModelUnavailable, match="BATCHMILL_CACHE_GB must be"):
        use(on_hub("a"))
