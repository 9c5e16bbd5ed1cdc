"""Token ids to steps and back: DP ranks, the KV cache, the scheduler and the engine's loop."""
