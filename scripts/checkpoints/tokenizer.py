"""Makes the tokenizer of the small checkpoints."""

from pathlib import Path

import tokenizers
import transformers

from scripts.checkpoints.kinds import Tokenizer

TEMPLATE = """{{ bos_token }}{% for message in messages %}<|user|>{{ message.role }}
{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}{{ message.content }}\
{% for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}\
{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|user|>assistant
{{ opening }}{% endif %}"""


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Byte-level, with a few merges. Both the tokenizer and the template write BOS."""
    specials = ["<s>", "</s>", "<|user|>", "<|end|>", "<|stop|>"]
    merges = [("o", "k"), ("Ġ", "H"), ("ĠH", "A"), ("T", "!"), ("t", "h"), ("th", "e"), ("Ġ", "the")]
    pieces = [*specials, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def make(recipe: Tokenizer, folder: Path) -> None:
    make_tokenizer().save_pretrained(folder)
