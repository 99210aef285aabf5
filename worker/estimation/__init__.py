"""Measures one model's part of a job for `batchmill estimate`.

A small job runs nothing like a large one: its batch is never full, and it breaks up shared
prefixes. So the real scheduler plays through thousands of lines with no model behind it, and the
model runs only a few of the steps that result, and the few answers that tell their lengths.
"""
