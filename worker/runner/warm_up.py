"""Runs every program once, the way real steps do, on block 0 before anything is kept there."""

import zlib

from podserve.protos.worker_pb2 import RankStep, Sampling, Step
from podserve.worker.distributed.relay import WarmUpRelay
from podserve.worker.runner.model_runner import ModelRunner
from podserve.worker.runner.programs import Programs
from podserve.worker.sampling.sampler import Truncation


def _rank_step(programs: Programs, tokens: int, rows: int, truncation: Truncation) -> RankStep:
    sizes, rank = programs.sizes, RankStep(starts=[0] * rows, counts=[1] * rows, sampled=range(rows))
    rank.slots.extend(row % sizes.max_num_seqs for row in range(rows))
    rank.tokens.extend([0] * tokens)  # Those beyond the spans are padding.
    rank.masks[0] = zlib.compress(b"\x01")
    top_k, top_p = int(truncation == Truncation.TOP_K_TOP_P), 0.5 if truncation else 1
    rank.resets.add(
        slot=0, sampling=Sampling(temperature=1, top_k=top_k, top_p=top_p, repetition_penalty=1, logprobs=0)
    )
    if sizes.tile_tokens and tokens == sizes.token_buckets[-1]:
        rank.patches.add()
    if programs.spec.pools:
        rank.pooled.add()
    return rank


def warm_up(runner: ModelRunner, programs: Programs) -> None:
    shapes = [(tokens, 1, Truncation.NONE) for tokens in programs.sizes.token_buckets]
    if programs.stage.last:
        shapes += [(rows, rows, truncation) for rows in programs.sizes.batch_buckets for truncation in Truncation]
    for shape in shapes:
        step = Step(dp_ranks=[_rank_step(programs, *shape)] * programs.mesh.dp_size)
        runner.dispatch(step, WarmUpRelay(programs.mesh))()
