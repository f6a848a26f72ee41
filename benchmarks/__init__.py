"""The project's own benchmarks. They are not in the wheel."""
