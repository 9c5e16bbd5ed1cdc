"""Where the time of a workload's steps goes. Recording is apart from analysis, which needs no device."""
