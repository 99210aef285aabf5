"""Puts the routes and the middleware together."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from batchmill.jobs.client import Client
from batchmill.jobs.server import errors, monitoring
from batchmill.jobs.server.admission import Admission
from batchmill.jobs.server.api import batches, files
from batchmill.jobs.server.dashboard import downloads, evaluations, jobs, pages, records, schedules
from batchmill.jobs.server.guard import Guard
from batchmill.jobs.server.service import Service


def create_app(
    client: Client, admission: Admission, api_key: str | None, max_file_bytes: int
) -> FastAPI:
    app = FastAPI(
        title="Batchmill",
        version=version("batchmill"),
        docs_url=None,  # FastAPI's viewers load their scripts from the internet
        redoc_url=None,
        redirect_slashes=False,
    )
    for kind in (HTTPException, RequestValidationError):  # the guard answers for all others
        app.add_exception_handler(kind, errors.respond)
    app.state.service = Service(client, admission, max_file_bytes)
    for module in (files, batches, pages, jobs, records, downloads, schedules, evaluations):
        app.include_router(module.router)
    app.add_middleware(Guard, api_key, max_file_bytes)
    monitoring.install(app, client)  # last, so that it counts the guard's refusals too
    return app
