"""Times the CPU backend's parts against the machine's limits."""
