"""What a request's biases and penalties do to single tokens."""

from array import array

from batchmill.worker.engine.request import EngineRequest


class Adjustments:
    """The distinct tokens of a prompt and its output, and how often the output has each."""

    def __init__(self, prompt: list[int]) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(prompt))}
        self.ids = array("q", self._places)
        self.counts = array("f", [0.0] * len(self.ids))

    @staticmethod
    def of(request: EngineRequest) -> "Adjustments | None":
        sampling = request.sampling
        if sampling.repetition_penalty != 1:
            return Adjustments(request.prompt)
        if sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias:
            return Adjustments([])
        return None

    def add(self, token: int) -> None:
        if token not in self._places:
            self._places[token] = len(self.ids)
            self.ids.append(token)
            self.counts.append(0.0)
        self.counts[self._places[token]] += 1
