"""Bias, penalties and bans. Elementwise and exactly rounded, so torch's own operators will do."""

import numpy as np
import torch
from torch import Tensor

from batchmill.kernels.ops.sampler import SamplingKernel
from batchmill.worker.engine.request import RequestFailed
from batchmill.worker.engine.sampling.state import SamplingState
from batchmill.worker.engine.transfer import to_device

_LARGEST = torch.finfo(torch.float32).max


class LogitsEditor:
    def __init__(self, kernel: SamplingKernel, width: int, device: torch.device) -> None:
        self._kernel = kernel
        self._width = width
        self._device = device

    def edit_logits(self, logits: Tensor, states: list[SamplingState]) -> None:
        """Edit in place; there is a row for each state."""
        _add_bias(logits, states)
        _penalize(logits, states)
        _ban(logits, states)


def _add_bias(logits: Tensor, states: list[SamplingState]) -> None:
    biases = {
        row * logits.shape[1] + token: bias
        for row, state in enumerate(states)
        for token, bias in state.request.sampling.logit_bias.items()
    }
    if biases:
        places = to_device(list(biases), np.int64, logits.device)
        logits.view(-1)[places] += to_device(list(biases.values()), np.float32, logits.device)


def _penalize(logits: Tensor, states: list[SamplingState]) -> None:
    places, divisors, deductions = [], [], []
    for row, state in enumerate(states):
        if state.adjustments:
            sampling, counts = state.request.sampling, np.array(state.adjustments.counts)
            places.append(np.array(state.adjustments.ids, np.int64) + row * logits.shape[1])
            divisors.append(np.full(len(counts), sampling.repetition_penalty))
            deductions.append(
                sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
            )
    if not places:
        return
    where = to_device(np.concatenate(places), np.int64, logits.device)
    bounded = np.concatenate(divisors).clip(1 / _LARGEST, _LARGEST)
    divisor = to_device(bounded, np.float32, logits.device)
    seen = logits.view(-1)[where]
    seen = torch.where(seen > 0, seen / divisor, seen * divisor)
    seen -= to_device(np.concatenate(deductions), np.float32, logits.device)
    logits.view(-1)[where] = seen.clamp(-_LARGEST, _LARGEST)


def _ban(logits: Tensor, states: list[SamplingState]) -> None:
    banned: list[int] = []
    for row, state in enumerate(states):
        if (forced := state.forced) is not None:
            logits[row].fill_(-torch.inf)
            logits[row, forced].fill_(0)
        elif (allowed := _allowed(state)) is None:
            banned += [row * logits.shape[1] + token for token in state.banned]
        else:
            barred = to_device(~allowed.numpy(), bool, logits.device)
            if asides := state.asides:
                places = to_device(asides, np.int64, logits.device)
                barred[places] &= logits[row, places] < logits[row].max()
            logits[row].masked_fill_(barred, -torch.inf)
    if banned:
        logits.view(-1).index_fill_(0, to_device(banned, np.int64, logits.device), -torch.inf)


def _allowed(state: SamplingState) -> Tensor | None:
    """The grammar's mask. `banned` narrows it, unless that would leave nothing."""
    if state.reasoning and state.reasoning.is_thinking:
        return None
    try:
        mask = state.constraint.allowed() if state.constraint else None
    except RequestFailed as failure:
        state.failure = failure  # the step goes on for the others
        return None
    if mask is None or not state.banned:
        return mask
    narrowed = mask.clone()
    narrowed[list(state.banned)] = False
    return narrowed if narrowed.any() else mask
