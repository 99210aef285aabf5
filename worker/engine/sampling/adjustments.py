"""What a request's biases and penalties do to single tokens, and the copy of that on the device."""

from array import array
from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.ops.sampler import LARGEST
from batchmill.worker.engine.request import EngineRequest, SamplingParams
from batchmill.worker.engine.transfer import to_device

_LEAST_GROWTH = 128  # entries that a request may add before it has to move
_MOST_ENTRIES = 1 << 24  # 128 MB. If the running requests have more, some are sent in each step.


def has_adjustments(sampling: SamplingParams) -> bool:
    subtracts = sampling.frequency_penalty or sampling.presence_penalty
    return bool(sampling.logit_bias or sampling.repetition_penalty != 1 or subtracts)


class Adjustments:
    """One request's entries, as `LogitEdits` has them: its biases, then each token that it has
    seen. They depend on its tokens alone, so they outlive a pre-emption."""

    def __init__(self, request: EngineRequest) -> None:
        sampling = request.sampling
        repetition = sampling.repetition_penalty
        self._frequency = float(np.float32(sampling.frequency_penalty))
        self._presence = sampling.presence_penalty
        self._penalizes = bool(repetition != 1 or self._frequency or self._presence)
        self.divisor = min(max(repetition, 1 / LARGEST), LARGEST)
        self.biases = len(sampling.logit_bias)
        seen = dict.fromkeys(request.prompt if repetition != 1 else ())
        self._places = {token: place for place, token in enumerate(seen, self.biases)}
        self._counts: dict[int, int] = {}  # in the output
        self.ids = array("i", [*sampling.logit_bias, *seen])
        self.amounts = array("f", [*sampling.logit_bias.values(), *[0.0] * len(seen)])
        self.unsent: list[int] = []  # the places that differ on the device
        self.start = self.room = 0  # in the table; it has no room until it is sent whole

    @staticmethod
    def of(request: EngineRequest) -> "Adjustments | None":
        return Adjustments(request) if has_adjustments(request.sampling) else None

    @property
    def wanted_room(self) -> int:
        size = len(self.ids)
        return size + max(_LEAST_GROWTH, size // 4) if self._penalizes else size + 1

    def add(self, token: int) -> None:
        if not self._penalizes:
            return
        place = self._places.setdefault(token, len(self.ids))
        if place == len(self.ids):
            self.ids.append(token)
            self.amounts.append(0.0)
        count = self._counts[token] = self._counts.get(token, 0) + 1
        self.amounts[place] = self._frequency * count  # each of these rounds to float32
        self.amounts[place] += self._presence
        self.unsent.append(place)


class AdjustmentTable:
    """A cache of requests' entries on the device. A step sends only those that changed.

    Room is handed out from front to back, and never returned. Once it runs out the table starts
    afresh, so nobody has to tell it that a request has ended or was pre-empted.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._residents: WeakSet[Adjustments] = WeakSet()
        self._used = 0
        self._entries = torch.zeros(2, 1, dtype=torch.int32, device=device)

    def update(self, requests: Sequence[Adjustments]) -> tuple[Tensor, Tensor]:
        """The ids and amounts of all entries. Each request's begin at its `start`."""
        moving = [each for each in requests if len(each.ids) >= each.room]
        if self._used + sum(each.wanted_room for each in moving) > self._entries.shape[1]:
            self._start_afresh(moving := list(requests))
        self._send(moving, [each for each in requests if len(each.ids) < each.room])
        return self._entries[0], self._entries[1].view(torch.float32)

    def _start_afresh(self, requests: list[Adjustments]) -> None:
        """The residents count too, because a step may come here with one slab of its rows."""
        wanted = sum(each.wanted_room for each in {*self._residents, *requests})
        size = max(min(3 * wanted, _MOST_ENTRIES), sum(each.wanted_room for each in requests))
        self._entries = torch.zeros(2, size, dtype=torch.int32, device=self._device)
        for each in self._residents:
            each.room = 0
        self._residents.clear()
        self._used = 0

    def _send(self, moving: list[Adjustments], staying: list[Adjustments]) -> None:
        changes = [(each, place) for each in staying for place in each.unsent]
        places = [np.array([each.start + place for each, place in changes], np.int64)]
        ids = array("i", [each.ids[place] for each, place in changes])
        amounts = array("f", [each.amounts[place] for each, place in changes])
        for each in moving:
            each.start, each.room = self._used, 0
            self._used += each.wanted_room
            places.append(np.arange(each.start, each.start + len(each.ids)))
            ids += each.ids
            amounts += each.amounts
        if ids:
            entries = np.stack([np.frombuffer(ids, np.int32), np.frombuffer(amounts, np.int32)])
            where = to_device(np.concatenate(places), np.int64, self._device)
            self._entries.index_copy_(1, where, to_device(entries, np.int32, self._device))
        # Nothing counts as sent before here, because a step that runs out of memory is run again.
        for each in moving:
            each.room = each.wanted_room
        self._residents.update(moving)
        for each in (*moving, *staying):
            each.unsent.clear()
