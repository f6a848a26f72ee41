"""Holds an agent on `sim` to what Gramine would allow. None of it confines or attests anything."""
