"""Text for scripted workers to say, and what they were asked."""

from tokenizers import Tokenizer

from support import DATA

TOKENIZER = Tokenizer.from_file(str(DATA / "tokenizer" / "tokenizer.json"))
THINKING_TEMPLATE = "{{ messages | map(attribute='content') | join('|') }}<think>"


def say(server, text):
    server.pipeline.script = TOKENIZER.encode(text, add_special_tokens=False).ids


def overhear(server, monkeypatch):
    """A list that gains the text of each prompt that the Api accepts."""
    prompts, submit = [], server.dispatcher.submit

    async def note(tickets):
        prompts.append(TOKENIZER.decode(list(tickets[0].request.prompt)))
        await submit(tickets)

    monkeypatch.setattr(server.dispatcher, "submit", note)
    return prompts
