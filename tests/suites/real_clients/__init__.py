"""Drives real agents, with and without mcpwarden. `test_real_clients.py` compares what they did."""
