"""What every route is handed."""

from dataclasses import dataclass, field
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, Request

from batchmill.jobs.client import Client
from batchmill.jobs.server.admission import Admission


@dataclass(frozen=True)
class Service:
    client: Client
    admission: Admission
    max_file_bytes: int
    # Few batches are created at once, as each holds a section of its input in memory.
    intakes: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(4))


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
