"""Control of runs while they last: list, kill, withdraw a rule, and notice drift.

See docs/reference/run.md.
"""
