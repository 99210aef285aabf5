import torch

from batchmill.kernels.host import HUGE_PAGE
from batchmill.worker.engine.kv_cache.prefault import Prefaulter


def test_each_page_is_written_once_and_never_in_a_block_already_in_use():
    caches = [torch.ones(40, size, dtype=torch.uint8) for size in (300_001, HUGE_PAGE // 4)]
    pages = Prefaulter(caches, threads=2)
    written = [[] for _ in caches]
    for blocks, most in (1, 1), (4, 4), (5, 5), (3, 5), (7, 7), (30, 30):
        pages.reach(blocks)
        for cache, places in zip(caches, written, strict=True):
            places += (cache.view(-1) == 0).nonzero()[:, 0].tolist()
            cache.fill_(1)
            assert places == list(range(0, most * cache.shape[1], HUGE_PAGE))
