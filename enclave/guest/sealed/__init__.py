"""The guest's work on sealed folders: opening the inputs, and sealing the outputs."""
