"""What grammars, drafts and adapters cost or gain, through HTTP, each against a plain server beside it."""
