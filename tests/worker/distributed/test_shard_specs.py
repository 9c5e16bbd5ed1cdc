import itertools

from podserve.worker.distributed.shard_specs import Even, KVHeads, QueryHeads


def test_each_query_head_is_on_one_tp_rank_beside_its_own_kv_head():
    for kv_heads, group, tp_size in itertools.product(range(1, 10), range(1, 9), range(1, 20)):
        keys, seen = KVHeads(kv_heads, 2), []
        queries = QueryHeads(keys, group)
        local_group = queries.width(tp_size) // keys.width(tp_size)
        for tp_rank in range(tp_size):
            own_keys, own_queries = keys.span(tp_rank, tp_size), queries.span(tp_rank, tp_size)
            assert len(own_keys) <= keys.width(tp_size) and len(own_queries) <= queries.width(tp_size)
            for local, row in enumerate(own_queries[::2]):
                assert own_keys[::2][local // local_group] // 2 == row // 2 // group
            seen += own_queries
        assert seen == list(range(queries.size))


def test_even_shards_cover_everything_once_and_in_place():
    for size, multiple, tp_size in itertools.product((1, 7, 300, 1024), (1, 256), range(1, 10)):
        spec = Even(size, multiple)
        spans = [spec.span(tp_rank, tp_size) for tp_rank in range(tp_size)]
        assert list(itertools.chain(*spans)) == list(range(size))
        assert all(span.start == tp_rank * spec.width(tp_size) for tp_rank, span in enumerate(spans) if span)
