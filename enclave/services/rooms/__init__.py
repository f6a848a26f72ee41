"""The clean room, as the build and the runner see it. Only a bundle with [exec] imports it."""
