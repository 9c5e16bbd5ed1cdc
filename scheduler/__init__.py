"""Token ids to steps and back: ranks, pools, the prefix cache, step planning and the engine loop."""
