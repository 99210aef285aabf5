"""One contract, for a folder and for S3."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise

import pytest

from batchmill.jobs import Client
from batchmill.jobs.errors import StoreError, StoreUnavailable, UnknownFormat
from batchmill.jobs.store import open_store
from batchmill.jobs.store.versioned import Document, check_store
from testkit.fleet import prompts
from testkit.proxy import Refusal, s3_proxy


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    is_s3 = request.param == "s3"
    return open_store(request.getfixturevalue("s3_store") if is_s3 else str(tmp_path / "store"))


@pytest.fixture
def proxied(s3, s3_store, monkeypatch):
    with s3_proxy(s3) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield open_store(s3_store), proxy


def test_a_conditional_write_needs_the_current_version(store):
    first = store.swap("a/key", b"1", None)
    assert store.swap("a/key", b"2", None) is None
    second = store.swap("a/key", b"3", first)
    assert store.swap("a/key", b"4", first) is None
    assert store.get("a/key") == (b"3", second)

    store.delete("a/key")
    store.delete("a/key")
    assert store.swap("a/key", b"5", second) is None
    assert store.get("a/key") is store.open("a/key") is None


def test_rival_updates_are_never_lost(store):
    class Signatures(Document):
        names: list[int]

    store.put("list", Signatures(names=[]).encode())
    with ThreadPoolExecutor(3) as pool:
        for name in range(9):
            pool.submit(Signatures.update, store, "list", lambda it, n=name: it.names.append(n))
    assert sorted(Signatures.read(store, "list").names) == list(range(9))


def test_listing_is_in_key_order_from_any_point(store):
    keys = [f"top/{a}/{b}/{c}" for a in "12" for b in "12" for c in ("x", "y")]
    for key in ["topmost/other", *reversed(keys)]:
        store.put(key, b"abc")
    for start, after in enumerate(["", *keys]):
        assert [entry.key for entry in store.entries("top/", after)] == keys[start:]
    assert [entry.key for entry in store.entries("top/", "top/1/3")] == keys[4:]

    store.delete_folder("top/")
    assert [(entry.key, entry.size) for entry in store.entries("")] == [("topmost/other", 3)]


@pytest.mark.parametrize("megabytes", [0, 17])
def test_an_upload_appears_whole_or_not_at_all_and_never_overwrites(store, megabytes):
    data = random.Random(1).randbytes(megabytes << 20)

    def upload(content, commit=True):
        with store.upload("big") as upload:
            for start in range(0, len(content), 1 << 20):
                upload.write(content[start : start + (1 << 20)])
            return commit and upload.commit()

    upload(data, commit=False)
    assert list(store.entries("")) == []
    assert upload(data)
    assert not upload(b"x" + data)
    for start in (0, len(data) // 3, len(data)):
        with store.open("big", start) as stream:
            assert stream.read() == data[start:]


def test_a_store_of_a_later_format_is_refused(store):
    check_store(store)
    check_store(store)
    store.put("store.json", b'{"format": 2}')
    with pytest.raises(UnknownFormat, match="format"):
        check_store(store)


def test_a_write_whose_reply_is_lost_still_counts_as_won(proxied):
    store, proxy = proxied
    faults = iter(["lose_reply"])
    proxy.rule = lambda _: next(faults, None)
    assert store.swap("key", b"mine", None) == store.get("key").version
    assert proxy.faults["lose_reply"] == 1


def test_a_download_resumes_where_its_connection_broke(proxied):
    store, proxy = proxied
    data = random.Random(2).randbytes(3 << 20)
    store.put("key", data)
    faults = cycle(["cut_body", "throttle", "cut_body", None])
    proxy.rule = lambda _: next(faults)
    assert store.open("key").read() == data == store.get("key").data


def test_a_missing_bucket_wrong_keys_and_a_dead_server_each_get_a_sentence(proxied, monkeypatch):
    store, proxy = proxied
    with pytest.raises(StoreError, match="The bucket 'absent' does not exist"):
        check_store(open_store("s3://absent/store"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StoreError, match="credentials"):
        open_store(store.address).get("key")
    proxy.rule = lambda _: "drop"
    with pytest.raises(StoreUnavailable, match=f"Cannot reach S3 at {proxy.url}"):
        store.get("key")


def test_a_full_disk_keeps_the_old_object_and_may_pass(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(28, "No space left on device")

    store = open_store(str(tmp_path))
    version = store.swap("key", b"old", None)
    monkeypatch.setattr("os.fsync", no_room)
    with pytest.raises(StoreUnavailable, match="No space left"):
        store.swap("key", b"new", version)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("key", b"old")]


def part_sizes(proxy):
    return [int(it.headers["Content-Length"]) for it in proxy.calls if "partNumber" in it.path]


def test_all_parts_but_the_last_have_one_size_however_the_writes_fall(proxied):
    store, proxy = proxied
    data = random.Random(3).randbytes(25 << 20)
    with store.upload("big") as upload:
        for start, end in pairwise([0, 1000, (8 << 20) + 77, len(data) - 5, len(data)]):
            upload.write(data[start:end])
        assert upload.commit()
    assert part_sizes(proxy) == [8 << 20] * 3 + [1 << 20]
    assert store.get("big").data == data


def test_parts_leave_room_for_twice_the_expected_size_and_more_is_refused(proxied, monkeypatch):
    store, proxy = proxied
    monkeypatch.setattr("batchmill.jobs.store.s3._MAX_PARTS", 2)
    data = bytes(18 << 20)
    with store.upload("big") as upload, pytest.raises(StoreError, match="16,777,216 bytes"):
        upload.write(data)
    with store.upload("big", expected_bytes=len(data) // 2) as upload:
        upload.write(data)
        assert upload.commit()
    assert [round(size / 2**20) for size in part_sizes(proxy)] == [9, 9]


def test_writes_and_batch_deletes_carry_content_md5_and_no_other_checksum(proxied):
    store, proxy = proxied

    def as_old_minio_or_object_lock(call):
        is_write = call.method == "PUT" or call.path.endswith("?delete")
        if is_write and "Content-MD5" not in call.headers:
            return Refusal(400, "MissingContentMD5")
        return Refusal(501, "NotImplemented") if "checksum" in str(call.headers).lower() else None

    proxy.rule = as_old_minio_or_object_lock
    store.put("folder/empty", b"")
    with store.upload("folder/big") as upload:
        upload.write(bytes(8 << 20))
        assert upload.commit()
    store.delete_folder("folder/")
    assert list(store.entries("")) == []


@pytest.mark.parametrize(("status", "blames_policy"), [(403, True), (400, False)])
def test_a_refusal_passes_on_the_servers_own_words(proxied, status, blames_policy):
    store, proxy = proxied
    proxy.rule = lambda _: Refusal(status, "Refused", "No right to\n kms:GenerateDataKey.")
    with pytest.raises(StoreError, match=r"Refused \(No right to kms:GenerateDataKey\)") as raised:
        store.put("key", b"")
    assert ("policy" in str(raised.value)) == blames_policy


def test_a_prefix_needs_no_final_slash_under_a_policy_for_its_contents(proxied, tmp_path):
    store, proxy = proxied
    for key in ("inputs/a.jsonl", "private.jsonl"):
        store.put(key, json.dumps(prompts(1)[0]).encode())
    proxy.rule = lambda call: None if "/inputs/" in call.path else Refusal(403, "AccessDenied")
    client = Client(tmp_path)
    assert client.status(client.submit(f"{store.address}/inputs")).request_counts.total == 1
    with pytest.raises(StoreError, match="AccessDenied to GetObject"):
        client.submit(f"{store.address}/private.jsonl")


def test_nothing_lies_under_an_object(store):
    store.put("Thumbs.db", b"stray")
    assert store.get("Thumbs.db/report.json") is store.open("Thumbs.db/report.json") is None
    assert list(store.entries("Thumbs.db/")) == []
    store.delete("Thumbs.db/report.json")
    store.delete_folder("Thumbs.db/")
    assert store.get("Thumbs.db").data == b"stray"
