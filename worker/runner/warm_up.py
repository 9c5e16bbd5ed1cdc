"""Runs every program once, the way real steps do, on block 0 before anything is kept there."""

import zlib

from podserve.protos.worker_pb2 import DPRankStep, Sampling, Step
from podserve.worker.distributed.relay import WarmUpRelay
from podserve.worker.runner.model_runner import ModelRunner
from podserve.worker.runner.programs import Programs
from podserve.worker.sampling.sampler import Truncation


def warm_up(runner: ModelRunner, programs: Programs) -> None:
    batches = [_batch(programs, tokens, 1, Truncation.NONE) for tokens in programs.sizes.token_buckets]
    if programs.stage.last:
        for rows in programs.sizes.batch_buckets:
            batches += [_batch(programs, rows, rows, truncation) for truncation in Truncation]
            batches.append(_greedy_batch(programs, rows))
    dp_size, num_steps = programs.mesh.dp_size, programs.sizes.num_scheduler_steps
    steps = [Step(dp_ranks=[batch] * dp_size) for batch in batches]
    if num_steps > 1:
        repeated = [_greedy_batch(programs, 1), *(_batch(programs, 1, 1, truncation) for truncation in Truncation)]
        for batch in repeated:
            batch.ClearField("masks")
            batch.resets[0].sampling.ClearField("logprobs")
            steps.append(Step(dp_ranks=[batch] * dp_size, num_steps=num_steps))
    for step in steps:
        finish = runner.dispatch(step, WarmUpRelay(programs.mesh))
        finish()


def _batch(programs: Programs, tokens: int, rows: int, truncation: Truncation) -> DPRankStep:
    """It asks for everything: a mask, a penalty, log-probabilities, and any image and pooling."""
    sizes = programs.sizes
    batch = DPRankStep(
        slots=[row % sizes.max_num_seqs for row in range(rows)],
        starts=[0] * rows,
        counts=[1] * rows,
        tokens=[0] * tokens,  # Those beyond the spans are padding.
        sampled=range(rows),
        masks={0: zlib.compress(b"\x01")},
    )
    top_k = 1 if truncation == Truncation.TOP_K_TOP_P else 0
    top_p = 1 if truncation == Truncation.NONE else 0.5
    sampling = Sampling(temperature=1, top_k=top_k, top_p=top_p, repetition_penalty=2, logprobs=0)
    batch.resets.add(slot=0, sampling=sampling)
    if sizes.patch_tokens and tokens == sizes.token_buckets[-1]:
        batch.patches.add()
    if programs.model.pooling:
        batch.pooled.add()
    return batch


def _greedy_batch(programs: Programs, rows: int) -> DPRankStep:
    batch = _batch(programs, rows, rows, Truncation.NONE)
    batch.ClearField("masks")
    batch.resets[0].sampling.CopyFrom(Sampling(top_p=1, repetition_penalty=1))
    return batch
