"""The Python side of the runtime: start-up, modes, events and the cache."""
