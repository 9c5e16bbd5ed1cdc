"""The most tokens a second that a layout could decode, if its chips ran at their published peaks."""

from dataclasses import dataclass

from podserve.config.chips import Generation
from podserve.config.mlps import ExpertsSpec
from podserve.config.model import ModelSpec
from podserve.config.parallel import Layout
from podserve.config.sizing import DTYPE_BYTES, Sizes
from podserve.config.stages import Stage


@dataclass(frozen=True)
class Bound:
    tokens_per_second: int
    limited_by: str  # HBM, FLOPs or interconnect
    sequences: int  # that decode at once, on all ranks
    context: int  # of each


def decode_bound(
    spec: ModelSpec, generation: Generation, layout: Layout, stages: list[Stage], sizes: Sizes, dtype: str, context: int
) -> Bound:
    """As many sequences decode as a rank can hold, in one batch for each stage, so that no stage idles."""
    sequences = min(sizes.max_num_seqs, sizes.sequences(context)) or 1
    batches = min(len(stages), sequences)
    steps = [_step_seconds(spec, generation, layout, stage, dtype, sequences / batches, context) for stage in stages]
    slowest, limit = max((seconds, name) for step in steps for name, seconds in step.items())
    # Between two of a sequence's tokens, its batch passes every stage, and the slowest stage runs every batch.
    period = max(sum(max(step.values()) for step in steps), batches * slowest)
    return Bound(round(layout.dp_size * sequences / period), limit, layout.dp_size * sequences, context)


def _step_seconds(
    spec: ModelSpec, generation: Generation, layout: Layout, stage: Stage, dtype: str, batch: float, context: int
) -> dict[str, float]:
    """What each resource of a chip would take alone."""
    devices, shards, split = generation.devices_per_chip, layout.tp_size, layout.split
    layers, size = [spec.layers[index] for index in stage.layers], DTYPE_BYTES[dtype]
    head = spec.table(split)  # The embedding is not read whole.
    read = stage.last * head.bytes(spec.head_scheme, size) + sum(
        it.read(spec.embed, batch, size, split) for it in layers
    )
    products = batch * (
        stage.last * head.numbers + sum(it.products(spec.embed, split, generation.fast_dtype) for it in layers)
    )
    for mixer in spec.mixers(stage.layers):
        used = batch * int(mixer.entries_used(context))
        read += used * mixer.entry_bytes(shards, size, "tpu")
        products += used * mixer.entry_products(shards)

    activations, chips = batch * spec.embed * size, -(-shards // devices)
    # In an all-reduce, a chip sends all but its own part twice: once to be summed, and once summed.
    sums = sum(bool(layer.mixer) + bool(layer.mlp) for layer in layers) + stage.first
    reduced = sums * 2 * activations * (chips - 1) / chips
    # Spread experts get the tokens of every other rank, and send a sum back to each.
    reduced += sum(isinstance(layer.mlp, ExpertsSpec) for layer in layers) * 2 * activations * (split.senders - 1)
    passed_on = 0 if stage.last else devices * activations / shards
    return {
        "HBM": devices * read / generation.hbm_bytes_per_second,
        "FLOPs": devices * 2 * products / generation.flops_per_second,
        "interconnect": max(reduced / generation.ici_bytes_per_second, passed_on / generation.dcn_bytes_per_second),
    }
