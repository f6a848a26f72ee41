"""What an enclave costs an agent, measured against a plain container. See docs/performance.md.

A new benchmark needs `rounds.interleave` to take its samples and `results.row` to sum them up.
"""
