"""A simulated paravisor: the report with which Azure binds a vTPM's key to the processor."""
