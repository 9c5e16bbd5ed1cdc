"""Tool calls and reasoning, in the formats that models write them.

A format is one class in `formats/` and one line in `registry.py`. It subclasses `ToolFormat` or `ReasoningFormat`, and
says how to detect it, how to parse it as text arrives, which grammar enforces it, and what its chat templates need of a
history.
"""
