"""Settings, and what follows from them alone: the parallel layout, sizes, and the table of chips."""
