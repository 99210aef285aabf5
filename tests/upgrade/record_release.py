"""Has a release write a store and a `run` folder, and packs both for test_upgrade.py.

    .venv/bin/python tests/upgrade/record_release.py COMMIT

Everything is written by that commit's own commands, on its own echo engine. Run this once for each
release, and never again for an old one: the archive stands for what its users have on their disks.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).absolute().parent
# The release lives in the past, so that its leases have run out and its schedules are due.
CLOCK = "import time\nnow = time.time\ntime.time = lambda: now() - {}\n"
THEN = 1_735_819_200  # 2025-01-02
SUITE = """
[models.main]
model = "echo"

[tasks.first]
scorer = "regex"
data = "rows.jsonl"
prompt = "{{ text }}"
pattern = "^first [0-9]"
"""


def record(commit):
    with tempfile.TemporaryDirectory() as name:
        source, made = Path(name, "source"), Path(name, "made")
        for folder in (source, made):
            folder.mkdir()
        code = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "x"], input=code, cwd=source, check=True)
        (source / "sitecustomize.py").write_text(CLOCK.format(time.time() - THEN))
        paths = [source, source / "infra/typing", source / "tests/support"]
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "BATCHMILL_STORE": "store",
            "BATCHMILL_CHECKPOINT_SECONDS": "0.2",
            "ECHO_HUB": name,
        }
        command = [sys.executable, "-P", Path(__file__).absolute(), "--within", source]
        subprocess.run(command, cwd=made, env=environment, check=True)
        with tarfile.open(HERE / f"releases/{commit}.tar.gz", "w:gz") as archive:
            for path in sorted(made.iterdir()):
                archive.add(path, path.name, filter=lambda it: it.replace(mtime=THEN, deep=False))


def use_release(source):
    import batchmill.jobs
    from testkit import echo
    from testkit.fleet import DATE, cli, prompts, write_jsonl
    from testkit.services import eventually
    from testkit.serving import chat_lines, in_thread

    assert Path(batchmill.jobs.__file__).is_relative_to(source)

    def do(*arguments):
        done = cli(*arguments)
        assert done.returncode == 0, done.stderr

    def kill_at(lines, store, *arguments):
        """It dies with the gated lines in flight, and their leases held."""
        client = batchmill.jobs.Client(store)
        with subprocess.Popen([*echo.COMMAND, *arguments], process_group=0) as process:
            eventually(lambda: [it.request_counts.completed for it in client.jobs()][:1] == [lines])
            os.killpg(process.pid, 9)

    crashing = {3: "!fail engine_crashed", 4: "!fail context_length_exceeded"}
    write_jsonl("finished.jsonl", [*prompts(12, special=crashing), "{"])
    write_jsonl("half.jsonl", [*prompts(40, special={9: "!gate end", 40: "!gate end"}), "{"])
    write_jsonl("nightly.jsonl", prompts(5))
    write_jsonl("rows.jsonl", [{"text": f"row {n}"} for n in range(12)])
    Path("suite.toml").write_text(SUITE)
    Path("upload.jsonl").write_bytes(chat_lines(6))

    do("submit", "finished.jsonl", "--id", "finished", "--date", DATE)
    do("eval", "suite.toml", "--submit", "--id", "scored")
    do("worker", "--exit-when-idle", 0)
    do("report", "scored", "--out", "report")
    do("submit", "half.jsonl", "--id", "half", "--date", DATE, "--shard-size", 10, "--seed", 7)
    kill_at(38, "store", "worker")
    do("submit", "nightly.jsonl", "--id", "untouched", "--date", DATE)
    do("eval", "suite.toml", "--submit", "--id", "unscored")
    do("schedule", "add", "nightly", "nightly.jsonl", "--cron", "@yearly", "--date", DATE)
    with in_thread("store") as caller:
        caller.upload(Path("upload.jsonl").read_bytes(), "upload.jsonl")
    options = ["--date", DATE, "--shard-size", "10"]
    kill_at(38, "out/.batchmill", "run", "half.jsonl", "--out", "out", *options)


if __name__ == "__main__":
    if sys.argv[1] == "--within":
        use_release(sys.argv[2])
    else:
        record(sys.argv[1])
