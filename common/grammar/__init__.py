"""The child processes in which llguidance runs. The API server checks grammars there, and engines follow them."""
