"""A worker in the test's own thread, which notes each prompt that it has had to compute."""

import hashlib
from dataclasses import replace

from batchmill.jobs import JobOptions
from batchmill.jobs.results.ending import end_job
from batchmill.worker.runner.context import WorkerContext
from batchmill.worker.runner.runner import Runner
from testkit.echo import EchoServer
from testkit.fleet import DATE, checked_records


class CountingServer(EchoServer):
    """Its answers depend on the whole request and on the model's settings. As with a real model,
    the seed counts only if it is drawn from, and the date only for a chat that says "today"."""

    def __init__(self, backend="echo"):
        super().__init__()
        self._backend = backend
        self.computed = []

    def submit(self, key, request, seed, today, job="", share=1):
        super().submit(key, request, seed, today, job, share)
        prompt, is_chat, *_, labels = self._waiting[key]
        self.computed.append(prompt)
        is_drawn = request.temperature > 0 and request.seed is None and not request.labels
        model = replace(self._model, name="", dtype=self._model.dtype or "float32")
        facts = f"{request.model_dump(exclude={'model'})} {model} {is_drawn and seed}"
        digest = hashlib.sha256(facts.encode()).hexdigest()
        self._waiting[key] = prompt, is_chat, digest, _reads_clock(request) and today, labels

    def tells_dates_apart(self, request, one, other):
        return _reads_clock(request)


def _reads_clock(request):
    return hasattr(request, "messages") and "today" in request.messages[-1].content


def runner_for(client, server, name="test"):
    context = WorkerContext(
        name, client.store, client.settings, "default", lambda it: end_job(client, it, retire=True)
    )
    return Runner(context, server), context


def work(client, server=None):
    """Run whatever is queued. Returns the prompts that were computed, sorted."""
    server = server or CountingServer()
    runner, _ = runner_for(client, server)
    while runner.drain():
        pass
    return sorted(server.computed)


def submit(client, requests, id=None, **options):
    options = JobOptions(**{"model": "echo", "date": DATE} | options)
    return client.submit(requests, id=id, options=options)


def records_of(client, job):
    return checked_records(lambda name: client.store.get(f"jobs/{job}/{name}").data)


def greedy(*prompts, **fields):
    return [{"prompt": prompt, "temperature": 0, **fields} for prompt in prompts]
