"""The table of masks on the devices."""

import random
import zlib

import numpy as np

from podserve.protos.worker_pb2 import MaskedRows
from podserve.worker.sampling.masks import MaskCache, apply_masks, mask_numbers, unpack_mask

VOCAB, ROWS, TABLE = 13, 8, 5


def test_each_row_gets_its_own_mask_even_if_the_table_has_room_for_few():
    rng, cache, table = random.Random(0), MaskCache(TABLE), np.zeros((TABLE, 2), np.uint8)
    patterns, stored, used, most_passes = rng.sample(range(1, 2**VOCAB), 9), 0, 0, 0
    for _ in range(60):
        by_row = {row: rng.choice(patterns) for row in rng.sample(range(ROWS), rng.randint(0, ROWS))}
        distinct = list(dict.fromkeys(by_row.values()))
        masked = MaskedRows(rows=by_row, masks=map(distinct.index, by_row.values()))
        logits = np.zeros((ROWS, VOCAB), np.float32)
        masks = [zlib.compress(pattern.to_bytes(2, "little")) for pattern in distinct]
        for passes, (new, rows_in_table) in enumerate(cache.place(masks), 1):
            for row, mask in new.items():
                table[row] = unpack_mask(mask, 2)
            logits = np.asarray(apply_masks(logits, table, mask_numbers(masked, rows_in_table, ROWS)))
            stored, most_passes = stored + len(new), max(most_passes, passes)
        used += len(distinct)
        allowed = [[bool(by_row.get(row, -1) >> token & 1) for token in range(VOCAB)] for row in range(ROWS)]
        assert (logits == 0).tolist() == allowed
    assert most_passes == 2 and TABLE < stored < 0.7 * used
