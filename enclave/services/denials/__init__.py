"""Records the denials that only the guest can see, such as a file that the agent missed."""
