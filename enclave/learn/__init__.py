"""`enclave learn`: one observed run on the owner's machine, and the manifest that it suggests.

`access` decides what the run is given, `trial` runs it, `proposal` turns what was seen into
changes with their reasons, and `document` makes those changes in the manifest's text.
"""
