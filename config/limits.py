"""Bounds on a request. The Api refuses what exceeds them, and workers size their arrays by them."""

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_PARTS = 2**18  # strings, arrays and objects
MAX_JSON_VALUES = 2**21 + 2**18  # numbers too: enough for the most prompt tokens
MAX_CHOICES = 256  # prompts times n
MAX_EMBEDDINGS = 2048
MAX_PROMPT_TOKENS = 2**21  # of all choices together
MAX_ECHOED_LOGPROBS = 2**19  # likewise, alternatives included
MAX_TOKENIZED_CHARACTERS = 2**22  # where the context is no bound
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 64  # the model's own end tokens included
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 1024
MAX_GRAMMAR_CHARACTERS = 2**18
MAX_TRACE_SECONDS = 10
