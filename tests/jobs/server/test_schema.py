"""Schemathesis makes requests from the server's own OpenAPI document, valid and not."""

import subprocess
import sys

import pytest

from testkit.handwork import answer_all
from testkit.serving import chat_lines, in_thread

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


@pytest.mark.long
def test_schemathesis_finds_no_server_error(tmp_path):
    with in_thread(tmp_path / "store", api_key="secret") as server:
        answer_all(server.client, server.create(chat_lines(2) + b"{no\n").id)
        server.create(chat_lines(2))
        command = [
            *(sys.executable, "-P", "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *("--header", "Authorization: Bearer secret", "--seed", "1", "--max-examples", "20"),
            *("--checks", f"{CHECKS},response_schema_conformance", "--generation-database", "none"),
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
        metrics = server.http.get("/metrics", headers={"authorization": "Bearer secret"}).text

    assert done.returncode == 0, done.stdout + done.stderr
    assert 'status="5' not in metrics
    for route in ("files/{file_id}/content", "files/{file_id}", "batches/{batch_id}/cancel"):
        assert f'route="/v1/{route}",status="200"' in metrics
