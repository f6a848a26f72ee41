"""Both ends of a call to the clean room. Only a bundle with [exec] imports any of it."""
