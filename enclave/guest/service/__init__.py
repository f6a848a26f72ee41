"""An agent's TLS: callers' connections end here, and those to other agents begin here.

`endpoint.py` decides whom to trust. It needs nothing else of the guest, so that it can run in the
supervisor or, in a confidential VM, in the runner.
"""
