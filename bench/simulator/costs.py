"""What a step would cost on TPUs that ran at their published rates, with one chip for each rank of each stage."""

import bisect
import functools

import numpy as np

from podserve.config.chips import CHIPS_PER_HOST, Generation
from podserve.config.cuts import WHOLE
from podserve.config.errors import SetupError
from podserve.config.families import describe
from podserve.config.mixers import CacheKind, MixerSpec
from podserve.config.model import ModelSpec
from podserve.config.settings import Settings
from podserve.config.sizing import DTYPE_BYTES, Sizes, choose_sizes, weight_bytes
from podserve.config.stages import Stage, split_layers
from podserve.protos.worker_pb2 import Capacity, Pull, Step

LLAMA_8B = describe(
    {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
)
WIDTH = DTYPE_BYTES["bfloat16"]

# Measured, the first three over loopback and the last beside an H200.
MESSAGE_SECONDS = 0.175e-3  # one way
GRPC_BYTES_PER_SECOND = 0.6e9
SOCKET_BYTES_PER_SECOND = 2.7e9
DISPATCH_SECONDS_PER_LAYER = 0.08e-3


def _bucket(buckets: tuple[int, ...], size: int) -> int:
    return buckets[bisect.bisect_left(buckets, size)]


class CostModel:
    def __init__(self, name: str, spec: ModelSpec, chip: Generation, ranks: int, stages: int) -> None:
        self._spec, self._chip = spec, chip
        self.stages = split_layers(spec, stages)
        self._matrix_seconds = functools.cache(self._count_matrix_seconds)
        self._attention_kinds = list(dict.fromkeys(spec.mixers()))
        self._attention_layers = np.array(
            [list(map(spec.mixers(stage.layers).count, self._attention_kinds)) for stage in self.stages]
        )
        try:
            self._sizes = min(map(self._fit, self.stages), key=lambda sizes: sizes.blocks)
        except SetupError:
            raise SetupError(
                f"A stage of {name} does not fit one {chip.name}. Raise --pipeline-parallel-size."
            ) from None
        # A tiny model would have millions of blocks, which take longer to set up than the simulation to run.
        blocks = min(self._sizes.blocks, self._sizes.max_num_seqs * self._sizes.blocks_per_sequence)
        self.cache_tokens = blocks * self._sizes.block_size
        self.capacity = Capacity(
            dp_size=ranks,
            pp_size=stages,
            max_num_seqs=self._sizes.max_num_seqs,
            max_num_batched_tokens=self._sizes.max_num_batched_tokens,
            max_model_len=self._sizes.max_model_len,
            block_size=self._sizes.block_size,
            blocks=self._sizes.division.pools(blocks),
            window=spec.window,
            token_buckets=self._sizes.token_buckets,
        )

    def _fit(self, stage: Stage) -> Sizes:
        spec, weights = self._spec, weight_bytes(self._spec, stage, WHOLE, "bfloat16")
        memory = self._chip.device_memory * self._chip.devices_per_chip
        # As for a GPU, which differs only in that its block size does not grow with the longest context.
        return choose_sizes(Settings(model=spec.model_type), spec, "gpu", memory, weights, stage.layers)

    def _seconds(self, numbers_read: np.ndarray | int, flops: np.ndarray | int) -> np.ndarray:
        return np.maximum(WIDTH * numbers_read / self._chip.hbm_bytes_per_second, flops / self._chip.flops_per_second)

    def bucket(self, step: Step) -> int:
        return _bucket(self._sizes.token_buckets, max(len(rank.tokens) for rank in step.dp_ranks))

    def device_seconds(self, step: Step) -> list[float]:
        """For each stage: its matrices on the padded batch, and the attention of its slowest rank."""
        seconds = (self._attention_layers @ self._attention_seconds(step)).max(axis=1)
        seconds += self._matrix_seconds(self.bucket(step))
        if rows := max(len(rank.sampled) for rank in step.dp_ranks):
            head = self._spec.head_parameters
            seconds[-1] += self._seconds(head, 2 * head * _bucket(self._sizes.batch_buckets, rows))
        return seconds.tolist()

    def _count_matrix_seconds(self, tokens: int) -> np.ndarray:
        embed, parts = self._spec.embed, [[self._spec.layers[index] for index in stage.layers] for stage in self.stages]
        read = np.array([sum(layer.read(embed, tokens, WIDTH) / WIDTH for layer in part) for part in parts])
        products = np.array([sum(layer.products(embed) for layer in part) for part in parts])
        return self._seconds(read, 2 * products * tokens)

    def _attention_seconds(self, step: Step) -> np.ndarray:
        """For one layer of each kind, on each rank."""
        starts = np.concatenate([rank.starts[:] for rank in step.dp_ranks])
        counts = np.concatenate([rank.counts[:] for rank in step.dp_ranks])
        owners = np.repeat(range(len(step.dp_ranks)), [len(rank.counts) for rank in step.dp_ranks])

        def by_span(kind: MixerSpec) -> np.ndarray:
            entries = kind.entries_used(starts + 1) + (counts - 1) * (kind.cache != CacheKind.STATE)
            pairs = counts * kind.entries_used(starts + (counts + 1) / 2)
            return self._seconds(entries * kind.entry_bytes(1, WIDTH) / WIDTH, 2 * kind.entry_products(1) * pairs)

        return np.array([np.bincount(owners, by_span(kind)) for kind in self._attention_kinds])

    def sending_seconds(self, step: Step) -> float:
        """The head sends the whole step to every host."""
        hosts = len(self.stages) * -(-self.capacity.dp_size // CHIPS_PER_HOST)
        return hosts * step.ByteSize() / GRPC_BYTES_PER_SECOND

    def pulling_seconds(self, pull: Pull) -> float:
        """The stages pull side by side."""

        def size(mixer: MixerSpec) -> int:
            entries = 1 if mixer.cache == CacheKind.STATE else self.capacity.block_size
            return len(pull.targets[mixer.cache].ids) * entries * mixer.entry_bytes(1, WIDTH)

        return max(sum(map(size, self._spec.mixers(stage.layers))) for stage in self.stages) / SOCKET_BYTES_PER_SECOND

    def activation_seconds(self, step: Step) -> float:
        """Each rank's padded batch goes to the next stage on a socket of its own."""
        return self.bucket(step) * self._spec.embed * WIDTH / SOCKET_BYTES_PER_SECOND
