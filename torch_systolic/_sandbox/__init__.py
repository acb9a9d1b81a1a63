"""Keeps a dry run from changing the user's files, and from uploading anything. It imports no PyTorch.

`process.call` runs a function in a confined process, and `block.confined` confines this one for a while. Both act on
system calls, so they hold for every library, for native code and for child processes. They guard against what an
ordinary script does, and not against one that tries to escape.
"""
