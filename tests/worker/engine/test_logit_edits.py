"""The device's copy of biases and penalties stays true, whichever requests a step holds."""

import random

import pytest
import torch

from batchmill.kernels.ops.sampler import ReferenceSampler
from batchmill.worker.engine.request import EngineRequest, SamplingParams
from batchmill.worker.engine.sampling import adjustments
from batchmill.worker.engine.sampling.adjustments import Adjustments, AdjustmentTable
from batchmill.worker.engine.sampling.grammar import Grammars
from batchmill.worker.engine.sampling.logits_processors import LogitsEditor
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.tokenizing.tokenizer import load_tokenizer
from testkit.kernels import CPU

WIDTH = 70
SAMPLINGS = [
    SamplingParams(),
    SamplingParams(logit_bias={3: 2.5, 69: -100}),
    SamplingParams(repetition_penalty=1.5),
    SamplingParams(frequency_penalty=0.25, presence_penalty=-0.5),
    SamplingParams({3: -1.0, 8: 4.0}, 0.5, frequency_penalty=-0.125, presence_penalty=2),
]
PENALIZED = EngineRequest(list(range(1000)), 9, SAMPLINGS[2])


def edited(logits, request, output):
    """As docs/requests.md defines them."""
    sampling, logits = request.sampling, logits.clone()
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    for token in {*request.prompt, *output}:
        value, penalty = logits[token], torch.tensor(sampling.repetition_penalty)
        count = output.count(token)
        deduction = sampling.frequency_penalty * count + sampling.presence_penalty * bool(count)
        logits[token] = (value / penalty if value > 0 else value * penalty) - deduction
    if len(output) < request.min_tokens:
        logits[list(request.stop_token_ids)] = -torch.inf
    return logits


@pytest.fixture
def sent(monkeypatch):
    """How many entries each copy to the device held."""
    sizes, to_device = [], adjustments.to_device

    def count(values, dtype, device):
        sizes.extend(values.shape[1:])
        return to_device(values, dtype, device)

    monkeypatch.setattr(adjustments, "to_device", count)
    return sizes


@pytest.mark.parametrize("most_entries", [40, 1 << 20])
def test_edits_follow_requests_that_come_pause_and_go(monkeypatch, most_entries):
    monkeypatch.setattr(adjustments, "_LEAST_GROWTH", 2)
    monkeypatch.setattr(adjustments, "_MOST_ENTRIES", most_entries)
    chance, editor = random.Random(0), LogitsEditor(ReferenceSampler(WIDTH), WIDTH, CPU)

    def start():
        prompt, stops = chance.choices(range(WIDTH), k=9), frozenset([chance.choice([68, 69])])
        request = EngineRequest(prompt, 99, chance.choice(SAMPLINGS), 3, stops)
        return SamplingState(request), []

    running = [start() for _ in range(8)]
    for step in range(60):
        if step % 4 == 0:
            running[chance.randrange(8)] = start()
        rows = chance.sample(running, 5)
        logits = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(step))
        expected = [edited(x, s.request, out) for x, (s, out) in zip(logits, rows, strict=True)]
        editor.edit_logits(logits, [state for state, _ in rows])
        assert logits.equal(torch.stack(expected))
        for state, output in rows:
            output.append(chance.randrange(30))
            state.accept(output[-1], 0.0)


@pytest.mark.parametrize("width", [200, 300])
def test_bans_narrow_a_grammar_unless_nothing_is_left(llama, width):
    """The tokenizer has more ids than one of these models has logits, and fewer than the other."""
    tokenizer = load_tokenizer(llama)
    grammars, (a, b) = Grammars(tokenizer, width, [0]), tokenizer.encode("ab", False)
    states = [
        SamplingState(
            EngineRequest([5], 9, min_tokens=1, stop_token_ids=frozenset(stops)),
            constraint=grammars.start("start: /[ab]/"),
        )
        for stops in ([], [a], [a, b])
    ]
    logits = torch.zeros(3, width)
    LogitsEditor(ReferenceSampler(width), width, CPU).edit_logits(logits, states)
    assert [row.isfinite().nonzero().flatten().tolist() for row in logits] == [[a, b], [b], [a, b]]


def test_a_step_sends_one_entry_for_each_request_even_in_slabs(sent):
    table, requests = AdjustmentTable(CPU), [Adjustments(PENALIZED) for _ in range(8)]
    for step in range(6):
        sent.clear()
        for first in range(0, 8, 2):
            table.update(requests[first : first + 2])
        for each in requests:
            each.add(998 + step)
    assert sent == [2] * 4


def test_ended_requests_do_not_make_the_table_grow():
    table = AdjustmentTable(CPU)
    assert max(len(table.update([Adjustments(PENALIZED)])[0]) for _ in range(50)) < 4000


def test_entries_are_sent_again_after_a_copy_fails(monkeypatch):
    table, old, new = AdjustmentTable(CPU), Adjustments(PENALIZED), Adjustments(PENALIZED)
    table.update([old])
    old.add(2000)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(adjustments, "to_device", lambda *_: 1 / 0)
        table.update([old, new])
    ids, _ = table.update([old, new])
    for each in (old, new):
        assert ids[each.start :][: len(each.ids)].tolist() == each.ids.tolist()
