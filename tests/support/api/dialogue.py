"""Text for scripted workers to say, and what they were asked."""

from tokenizers import Tokenizer

from support import DATA

TOKENIZER = Tokenizer.from_file(str(DATA / "tokenizer" / "tokenizer.json"))
THINKING_TEMPLATE = "{{ messages | map(attribute='content') | join('|') }}<think>"


def say(server, text):
    server.executor.script = TOKENIZER.encode(text, add_special_tokens=False).ids


def overhear(server, monkeypatch, skip_special_tokens=True):
    """A list that gains the text of each prompt that the API server accepts."""
    prompts, submit = [], server.dispatcher.submit

    async def record(request_states):
        prompts.append(TOKENIZER.decode(list(request_states[0].request.prompt), skip_special_tokens))
        await submit(request_states)

    monkeypatch.setattr(server.dispatcher, "submit", record)
    return prompts
