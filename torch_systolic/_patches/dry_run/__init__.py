"""The patches that act only during a dry run."""
