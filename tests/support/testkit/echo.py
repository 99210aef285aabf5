"""A trivial, deterministic `ModelServer`, and the real CLI on top of it.

    python -P echo.py ARGS…      `batchmill ARGS…`, whose workers and runners use EchoServer

An answer is a hash of the request, its seed, the date and the model's revision. A model's name
may start with a behaviour: `missing`, `broken`, `nan`, `deadly`, `slow` (it only warns). So may a
prompt: `!fail CODE`, `!kill`, `!bug`, `!garbled`, `!long`, `!gate NAME` (answered once ECHO_HUB
has the file NAME). A model such as `int4-nan` misbehaves only with that quantization. One in a
folder has the text of its file `weights` for a revision. A request with labels gets the first.

ECHO_HUB      a folder that stands for the model hub: `down` is an outage, `revision` the branch
ECHO_RATE     answers a second (default: no limit)
ECHO_ROOM     how many requests it takes at once
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

COMMAND = (sys.executable, "-P", __file__)
WARNING = "The test engine was asked to warn."


def expected_hash(request, job_seed=0, date="2025-01-02"):
    """The end of the answer that a line of input is owed, worked out with none of the product."""
    body = request.get("body", request)
    prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    digest = hashlib.sha256(f"{job_seed}:{request['custom_id']}".encode()).digest()
    seed = int.from_bytes(digest[:8], "big") >> 1
    return hashlib.sha256(f"{prompt} {seed} {date} {body['model']}".encode()).hexdigest()[:16]


def _behaves(model, behaviour):
    return model.name.removeprefix(f"{model.quantize}-").startswith(behaviour)


class EchoServer:
    def __init__(self, machine=None):
        from batchmill.worker.serving.backlog import Backlog

        self._backend = "reference" if machine and machine.backend == "reference" else "echo"
        self._hub = Path(os.environ.get("ECHO_HUB", "/nonexistent"))
        self._interval = 1 / float(os.environ.get("ECHO_RATE", "inf"))
        self._backlog = Backlog(int(os.environ.get("ECHO_ROOM", 512)))
        self._model = None
        self._waiting = {}
        self._next_at = 0.0

    def pin(self, name):
        from batchmill.worker.errors import ModelNotFound

        self._reach_hub()
        if name.startswith("missing"):
            raise ModelNotFound(f"There is no model '{name}'.")
        branch = Path(name, "weights") if Path(name).is_absolute() else self._hub / "revision"
        return branch.read_text() if branch.exists() else "first"

    def base_of(self, name, revision, given, give_up):
        return given

    def pin_base(self, base):
        return self.pin(base)

    def load(self, model, give_up):
        from batchmill.worker.engine.settings import Environment
        from batchmill.worker.errors import ModelError

        assert not self._waiting or model == self._model, "the model changed under requests"
        self._reach_hub()
        if _behaves(model, "broken"):
            raise ModelError(f"The weights of '{model.name}' are damaged.")
        if _behaves(model, "deadly"):
            os.kill(os.getpid(), signal.SIGKILL)
        self._model = model
        dtype, warnings = model.dtype or "float32", [WARNING] * model.name.startswith("slow")
        own = "fp8" if model.name.endswith("FP8") else None
        more = {"warnings": warnings, "kv_dtype": model.kv_dtype}
        return Environment(dtype, model.quantize or own, "cpu", None, self._backend, **more)

    def room(self, job=None, share=1):
        return self._backlog.room(job, share)

    def submit(self, key, request, seed, today, job="", share=1):
        prompt = (
            request.messages[-1].content if hasattr(request, "messages") else request.prompts[0]
        )
        assert prompt != "!bug"
        if not self._waiting:
            self._next_at = time.monotonic() + self._interval
        labels = getattr(request, "labels", None)
        self._waiting[key] = (str(prompt), hasattr(request, "messages"), seed, today, labels)
        self._backlog.add(key, job, 1, share)

    def tells_dates_apart(self, request, one, other):
        return True

    def notice(self, request):
        return None

    def cancel(self, key):
        self._backlog.discard(key)
        self._waiting.pop(key, None)

    def poll(self, timeout):
        from batchmill.worker.serving.interface import Answer

        time.sleep(min(max(self._next_at - time.monotonic(), 0), timeout))
        answers, now = [], time.monotonic()
        for key, request in list(self._waiting.items()):
            if self._next_at > now:
                break
            if not self._is_gated(request[0]):
                self._next_at = max(self._next_at, now - 0.1) + self._interval
                self._backlog.discard(key)
                answers.append(Answer(key, self._answer(*self._waiting.pop(key))))
        if not answers and self._next_at <= now:
            time.sleep(timeout)
        return answers

    def progress(self):
        return {}

    def close(self):
        for key in list(self._waiting):
            self.cancel(key)

    def _reach_hub(self):
        from batchmill.worker.errors import ModelUnavailable

        if (self._hub / "down").exists():
            raise ModelUnavailable("The model hub cannot be reached.")

    def _is_gated(self, prompt):
        return prompt.startswith("!gate") and not (self._hub / prompt.split()[1]).exists()

    def _answer(self, prompt, is_chat, seed, today, labels):
        if prompt.startswith("!kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if prompt.startswith("!fail") or _behaves(self._model, "nan"):
            from batchmill.worker.engine.request import RequestFailed

            code = prompt.split()[1] if prompt.startswith("!fail") else "non_finite_logits"
            return RequestFailed(code, "The test engine was asked to fail.")
        facts = f"{prompt} {seed} {today} {self._model.name.removesuffix('@main')}".encode()
        text = f"{self._model.revision} {hashlib.sha256(facts).hexdigest()[:16]}"
        if prompt.startswith("!garbled"):
            text += "\ud800"
        text = labels[0] if labels else text
        reply = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
        if labels:
            reply["label_probabilities"] = {label: float(label == text) for label in labels}
        reason = "length" if prompt.startswith("!long") else "stop"
        words = prompt.count(" ") + 1
        return {
            "object": "chat.completion" if is_chat else "text_completion",
            "choices": [{"index": 0, **reply, "logprobs": None, "finish_reason": reason}],
            "usage": {"prompt_tokens": words, "completion_tokens": 2, "total_tokens": words + 2},
        }


def main():
    role = sys.argv[1]
    if role == "--as-runner":
        from batchmill.worker.entrypoints import run as process
    elif role == "--as-worker":
        from batchmill.worker.entrypoints import fleet as process
    else:
        from batchmill.jobs import cli, launch

        launch.LOCAL_RUNNER = (*COMMAND, "--as-runner")
        launch.FLEET_WORKER = (*COMMAND, "--as-worker")
        return cli.main()
    del sys.argv[1]
    return process.main(EchoServer)


if __name__ == "__main__":
    main()
