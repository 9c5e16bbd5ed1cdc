"""Moves KV blocks between devices, hosts and engines."""
