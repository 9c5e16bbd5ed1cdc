from . import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNFINISHED: _ClassVar[FinishReason]
    STOP: _ClassVar[FinishReason]
    LENGTH: _ClassVar[FinishReason]
    ERROR: _ClassVar[FinishReason]
    PREFILLED: _ClassVar[FinishReason]
UNFINISHED: FinishReason
STOP: FinishReason
LENGTH: FinishReason
ERROR: FinishReason
PREFILLED: FinishReason

class ToEngine(_message.Message):
    __slots__ = ("submit", "cancel", "status", "patch", "tokenizer", "grammar", "followers")
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PATCH_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    submit: Submission
    cancel: Cancellation
    status: StatusQuery
    patch: _worker_pb2.ImagePatch
    tokenizer: GrammarTokenizer
    grammar: Grammar
    followers: _containers.RepeatedCompositeFieldContainer[ToEngine]
    def __init__(self, submit: _Optional[_Union[Submission, _Mapping]] = ..., cancel: _Optional[_Union[Cancellation, _Mapping]] = ..., status: _Optional[_Union[StatusQuery, _Mapping]] = ..., patch: _Optional[_Union[_worker_pb2.ImagePatch, _Mapping]] = ..., tokenizer: _Optional[_Union[GrammarTokenizer, _Mapping]] = ..., grammar: _Optional[_Union[Grammar, _Mapping]] = ..., followers: _Optional[_Iterable[_Union[ToEngine, _Mapping]]] = ...) -> None: ...

class FromEngine(_message.Message):
    __slots__ = ("receipt", "outputs", "status", "interrupted", "followers")
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    receipt: Receipt
    outputs: Outputs
    status: EngineStatus
    interrupted: Interrupted
    followers: _containers.RepeatedCompositeFieldContainer[FromEngine]
    def __init__(self, receipt: _Optional[_Union[Receipt, _Mapping]] = ..., outputs: _Optional[_Union[Outputs, _Mapping]] = ..., status: _Optional[_Union[EngineStatus, _Mapping]] = ..., interrupted: _Optional[_Union[Interrupted, _Mapping]] = ..., followers: _Optional[_Iterable[_Union[FromEngine, _Mapping]]] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("requests", "accepted")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    accepted: bool
    def __init__(self, requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ..., accepted: _Optional[bool] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "attempt", "prompt", "output", "max_tokens", "sampling", "cache_salt", "alone", "prefill_only", "lease", "guided", "grammar_slot", "adapter", "patches", "pool_from", "priority", "group")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ONLY_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    GUIDED_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_SLOT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    POOL_FROM_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    id: int
    attempt: int
    prompt: _containers.RepeatedScalarFieldContainer[int]
    output: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    sampling: _worker_pb2.Sampling
    cache_salt: str
    alone: bool
    prefill_only: bool
    lease: Lease
    guided: bool
    grammar_slot: int
    adapter: str
    patches: _containers.RepeatedCompositeFieldContainer[_worker_pb2.ImagePatch]
    pool_from: int
    priority: int
    group: int
    def __init__(self, id: _Optional[int] = ..., attempt: _Optional[int] = ..., prompt: _Optional[_Iterable[int]] = ..., output: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[_worker_pb2.Sampling, _Mapping]] = ..., cache_salt: _Optional[str] = ..., alone: _Optional[bool] = ..., prefill_only: _Optional[bool] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ..., guided: _Optional[bool] = ..., grammar_slot: _Optional[int] = ..., adapter: _Optional[str] = ..., patches: _Optional[_Iterable[_Union[_worker_pb2.ImagePatch, _Mapping]]] = ..., pool_from: _Optional[int] = ..., priority: _Optional[int] = ..., group: _Optional[int] = ...) -> None: ...

class GrammarTokenizer(_message.Message):
    __slots__ = ("json", "end_tokens")
    JSON_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    json: bytes
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, json: _Optional[bytes] = ..., end_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("slot", "lark")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    LARK_FIELD_NUMBER: _ClassVar[int]
    slot: int
    lark: str
    def __init__(self, slot: _Optional[int] = ..., lark: _Optional[str] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("id", "dp_rank", "boundary", "blocks", "senders")
    class BlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _worker_pb2.Blocks
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_worker_pb2.Blocks, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    DP_RANK_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SENDERS_FIELD_NUMBER: _ClassVar[int]
    id: int
    dp_rank: int
    boundary: int
    blocks: _containers.MessageMap[str, _worker_pb2.Blocks]
    senders: _containers.RepeatedCompositeFieldContainer[_worker_pb2.SenderInfo]
    def __init__(self, id: _Optional[int] = ..., dp_rank: _Optional[int] = ..., boundary: _Optional[int] = ..., blocks: _Optional[_Mapping[str, _worker_pb2.Blocks]] = ..., senders: _Optional[_Iterable[_Union[_worker_pb2.SenderInfo, _Mapping]]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("verdict", "reason")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        QUEUED: _ClassVar[Receipt.Verdict]
        QUEUE_FULL: _ClassVar[Receipt.Verdict]
        NOT_READY: _ClassVar[Receipt.Verdict]
        INVALID: _ClassVar[Receipt.Verdict]
    QUEUED: Receipt.Verdict
    QUEUE_FULL: Receipt.Verdict
    NOT_READY: Receipt.Verdict
    INVALID: Receipt.Verdict
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    verdict: Receipt.Verdict
    reason: str
    def __init__(self, verdict: _Optional[_Union[Receipt.Verdict, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class Cancellation(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class StatusQuery(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Interrupted(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("ids", "attempts", "tokens", "details")
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: OutputDetails
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[OutputDetails, _Mapping]] = ...) -> None: ...
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    attempts: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    details: _containers.MessageMap[int, OutputDetails]
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., attempts: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., details: _Optional[_Mapping[int, OutputDetails]] = ...) -> None: ...

class OutputDetails(_message.Message):
    __slots__ = ("logprobs", "prompt_logprobs", "embedding", "cached_tokens", "queue_seconds", "finish", "error", "grammar_failed", "lease")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FAILED_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    logprobs: _worker_pb2.Logprobs
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Logprobs]
    embedding: bytes
    cached_tokens: int
    queue_seconds: float
    finish: FinishReason
    error: str
    grammar_failed: bool
    lease: Lease
    def __init__(self, logprobs: _Optional[_Union[_worker_pb2.Logprobs, _Mapping]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[_worker_pb2.Logprobs, _Mapping]]] = ..., embedding: _Optional[bytes] = ..., cached_tokens: _Optional[int] = ..., queue_seconds: _Optional[float] = ..., finish: _Optional[_Union[FinishReason, str]] = ..., error: _Optional[str] = ..., grammar_failed: _Optional[bool] = ..., lease: _Optional[_Union[Lease, _Mapping]] = ...) -> None: ...

class EngineStatus(_message.Message):
    __slots__ = ("role", "state", "pid", "progress", "error", "capacity", "waiting", "compiles_after_ready", "prompt_tokens_computed", "kv_bytes_received", "preemptions", "ranks", "workers", "weights", "crashed", "will_retry", "failures", "failed_pulls", "model", "steps", "step_tokens", "padding_tokens", "draft_tokens", "accepted_draft_tokens", "host_cache_hits", "model_digest", "adapter_digests", "overdue", "experts_read")
    class AdapterDigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    COMPILES_AFTER_READY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CRASHED_FIELD_NUMBER: _ClassVar[int]
    WILL_RETRY_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    FAILED_PULLS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PADDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_READ_FIELD_NUMBER: _ClassVar[int]
    role: str
    state: str
    pid: int
    progress: _worker_pb2.Progress
    error: str
    capacity: _worker_pb2.Capacity
    waiting: int
    compiles_after_ready: int
    prompt_tokens_computed: int
    kv_bytes_received: int
    preemptions: int
    ranks: _containers.RepeatedCompositeFieldContainer[DPRankStatus]
    workers: _containers.RepeatedCompositeFieldContainer[_worker_pb2.WorkerInfo]
    weights: str
    crashed: bool
    will_retry: bool
    failures: int
    failed_pulls: int
    model: str
    steps: int
    step_tokens: int
    padding_tokens: int
    draft_tokens: int
    accepted_draft_tokens: int
    host_cache_hits: int
    model_digest: str
    adapter_digests: _containers.ScalarMap[str, str]
    overdue: bool
    experts_read: int
    def __init__(self, role: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., progress: _Optional[_Union[_worker_pb2.Progress, _Mapping]] = ..., error: _Optional[str] = ..., capacity: _Optional[_Union[_worker_pb2.Capacity, _Mapping]] = ..., waiting: _Optional[int] = ..., compiles_after_ready: _Optional[int] = ..., prompt_tokens_computed: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., preemptions: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[DPRankStatus, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[_worker_pb2.WorkerInfo, _Mapping]]] = ..., weights: _Optional[str] = ..., crashed: _Optional[bool] = ..., will_retry: _Optional[bool] = ..., failures: _Optional[int] = ..., failed_pulls: _Optional[int] = ..., model: _Optional[str] = ..., steps: _Optional[int] = ..., step_tokens: _Optional[int] = ..., padding_tokens: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., accepted_draft_tokens: _Optional[int] = ..., host_cache_hits: _Optional[int] = ..., model_digest: _Optional[str] = ..., adapter_digests: _Optional[_Mapping[str, str]] = ..., overdue: _Optional[bool] = ..., experts_read: _Optional[int] = ...) -> None: ...

class DPRankStatus(_message.Message):
    __slots__ = ("running", "blocks_in_use", "blocks_total", "requests_served")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_SERVED_FIELD_NUMBER: _ClassVar[int]
    running: int
    blocks_in_use: int
    blocks_total: int
    requests_served: int
    def __init__(self, running: _Optional[int] = ..., blocks_in_use: _Optional[int] = ..., blocks_total: _Optional[int] = ..., requests_served: _Optional[int] = ...) -> None: ...
