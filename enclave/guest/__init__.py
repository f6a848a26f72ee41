"""All that runs inside the enclave besides the agent."""
