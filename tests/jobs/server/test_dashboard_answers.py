"""How the dashboard shows labels, embeddings, rankings and answers that were copied."""

import base64
import html
import re
import struct

import pytest

from batchmill.jobs import JobOptions
from batchmill.jobs.server.progress import JobStats
from batchmill.jobs.state import catalog
from testkit.fleet import prompts
from testkit.handwork import answer_all
from testkit.populated import answer_with


def words(server, path):
    """The text of a page, with single spaces."""
    page = server.http.get(path).raise_for_status().text.partition("<main>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def answered(server, url, body, answer):
    """The texts of the list and of the line's own page, for a job of one line."""
    job = server.client.submit([{"custom_id": "a", "url": url, "body": {"model": "m", **body}}])
    answer_with(server.client, job, lambda _: answer)
    return words(server, f"/jobs/{job}/results"), words(server, f"/jobs/{job}/lines/1")


@pytest.mark.parametrize("url", ["/v1/completions", "/v1/chat/completions"])
def test_labels_come_with_their_probabilities_and_the_likeliest_first(server, url):
    shares = {"a": 0.01, "<b>": 0.7, "c": 0.02, "d": 0.2, "e": 0.04, "f": 0.03}
    asked = {"messages": [{"role": "user", "content": "?"}]} if "chat" in url else {"prompt": "?"}
    choice = {"text": "<b>", "message": {"content": "<b>"}, "finish_reason": "stop"}
    answer = {"choices": [choice | {"label_probabilities": shares}]}
    listed, whole = answered(server, url, asked | {"labels": list(shares)}, answer)
    assert "answer <b> <b> 70.0% d 20.0% e 4.0% f 3.0% c 2.0% Show 1 more label" in listed
    assert whole.endswith("c 2.0% a 1.0%")


def test_an_embedding_shows_its_size_and_its_start(server):
    vector = [n / 512 for n in range(384)]
    packed = base64.b64encode(struct.pack("<384f", *vector)).decode()
    answer = {"data": [{"embedding": vector}, {"embedding": packed}]}
    start = "384 dimensions [0.0000, 0.0020, 0.0039, 0.0059, …]"
    for text in answered(server, "/v1/embeddings", {"input": ["x", "y"]}, answer):
        assert text.endswith(f"input 1 x input 2 y embedding 1 {start} embedding 2 {start}")


def test_a_ranking_shows_each_document_beside_its_score(server):
    results = [{"index": index, "relevance_score": index / 10} for index in range(6, 0, -1)]
    asked = {"query": "Which?", "documents": list("ABCDEFG"), "top_n": 6}
    listed, whole = answered(server, "/v1/rerank", asked, {"results": results})
    assert "query Which? document 1 A document 7 0.6 G document 6 0.5 F" in listed
    assert listed.endswith("document 3 0.2 C Show 1 more document")
    assert whole.endswith("document 2 0.1 B")


def test_the_scores_of_pairs_follow_the_pairs(server):
    asked, answer = {"text_1": ["P", "Q"], "text_2": ["A", "B"]}, [{"score": -3.5}, {"score": 2.0}]
    listed, _ = answered(server, "/v1/score", asked, {"data": answer})
    assert listed.endswith("query P document 1 A query Q document 2 B document 1 -3.5 document 2 2")


def test_a_long_chat_shows_its_first_and_last_messages(server):
    messages = [{"role": "user", "content": f"m{number}"} for number in range(9)]
    answer = {"choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}]}
    listed, whole = answered(server, "/v1/chat/completions", {"messages": messages}, answer)
    assert "user m0 Show 3 more messages user m4" in listed
    assert re.findall(r"m\d", whole) == [message["content"] for message in messages]


def test_responses_are_filtered_to_those_cut_short(server):
    def reply(line):
        usage = {"input_tokens": 1, "output_tokens": 1}
        usage |= {"input_tokens_details": {}, "output_tokens_details": {}}
        status = "incomplete" if line.number == 2 else "completed"
        return {"status": status, "output": [], "usage": usage}

    lines = [{"url": "/v1/responses", "body": {"model": "m", "input": text}} for text in "abc"]
    job = server.client.submit(lines)
    answer_with(server.client, job, reply)
    listed = words(server, f"/jobs/{job}/results?finish_reason=length")
    assert re.findall(r"Line (\d)", listed) == ["2"]


def test_reused_answers_are_counted_and_add_no_speed(server):
    client = server.client
    answer_all(client, client.submit(prompts(2), id="old"))
    answer_all(client, client.submit(prompts(10), id="new", options=JobOptions(reuse="old")))
    manifest = client.status("new")
    manifest.reused, manifest.usage.copied_completion_tokens = 2, 2
    manifest.timing.started_at = manifest.timing.finalizing_at - 4
    client.store.put("jobs/new/manifest.json", manifest.encode())
    stats = JobStats(catalog.load(client.store, "new"), manifest)
    assert (stats.answers_per_second, stats.tokens_per_second) == (2, 2)
    assert "10 of 10 lines, 2 reused" in words(server, "/")
    assert "Of these, reused 2" in words(server, "/jobs/new")
    assert 'href="/jobs/old"' in server.http.get("/jobs/new").text


def test_a_job_shows_its_priority_and_its_empty_cells(server):
    options = JobOptions(model="m", template="Say {{ text }}", priority="high")
    job = server.client.submit([{"text": "a"}, {"text": None}], options=options)
    assert "high priority" in words(server, "/")
    assert re.search(r"1 empty cell.*Priority high", words(server, f"/jobs/{job}"))
