"""When a job will end, from the pace that each of its workers writes into its leases."""

import time
from collections import defaultdict
from statistics import fmean

from batchmill.jobs.state.job import JobState
from batchmill.jobs.state.lease import Pace
from batchmill.jobs.state.progress import JobProgress


def seconds_left(progress: JobProgress, state: JobState) -> float | None:
    """None unless a worker that runs the job now has measured its pace."""
    paces: defaultdict[str | None, list[Pace]] = defaultdict(list)  # by holder
    shards: defaultdict[str | None, list[tuple[int, Pace | None]]] = defaultdict(list)
    for shard in progress.runnable(state):
        lease = progress.unfinished[shard]
        lines = progress.job.shards[shard].lines - (lease.tally.lines if lease else 0)
        holder = lease.holder if lease and lease.is_running() else None
        pace = lease.current_report().pace if lease and holder else None
        shards[holder].append((lines, pace))
        if pace:
            paces[holder].append(pace)
    if not paces:
        return None
    latest = {holder: max(own, key=lambda pace: pace.at) for holder, own in paces.items()}
    tokens_a_line = fmean(pace.tokens_a_line for pace in latest.values())
    usual_speed = fmean(pace.tokens_a_second for pace in latest.values())

    def tokens_left(lines: int, pace: Pace | None) -> float:
        forecast = pace.tokens_left if pace else None
        return lines * tokens_a_line if forecast is None else forecast

    all_tokens = sum(tokens_left(*shard) for shard in shards.pop(None, ()))
    all_speed = longest = 0.0
    for holder, own in shards.items():
        # A worker that has just begun, or is of the first release, is taken to be like the others.
        speed = latest[holder].tokens_a_second if holder in latest else usual_speed
        age = time.time() - fmean(pace.at for pace in paces[holder]) if holder in latest else 0
        since = speed * max(age, 0)  # the worker's clock may be ahead
        tokens = max(sum(tokens_left(*shard) for shard in own) - since, 0)
        all_tokens, all_speed = all_tokens + tokens, all_speed + speed
        longest = max(longest, tokens / speed)  # no other worker can help with leased lines
    return round(max(all_tokens / all_speed, longest, 1), 1)
