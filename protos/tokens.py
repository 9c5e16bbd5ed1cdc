"""What the scheduler and the workers must read alike in the token ids of a step and of its result."""

LAST_SAMPLED = -1  # In a step: the token that the slot sampled last, or a draft after it, which only the workers have.
FAILED = -1  # In a result: the row's logits were not finite.
REJECTED = -2  # In a result: the row follows a draft that was wrong.
NO_DRAFT = -1  # Among a result's drafts. If a step has it verified all the same, it is token 0.
