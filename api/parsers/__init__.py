"""Tool calls and reasoning, in the formats that models write them."""
