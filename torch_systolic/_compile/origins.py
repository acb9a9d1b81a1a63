"""The line and the named scopes of a graph's node, for the ops that tracing it records."""

import contextlib
import re

from torch.fx import Node

from torch_systolic._runtime import origins

_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)


def of(node: Node) -> contextlib.ExitStack:
    """AOTAutograd gives a backward node the stack and annotations of its forward node."""
    stack = contextlib.ExitStack()
    for key, name in node.meta.get("custom", {}).items():
        if str(key).startswith(origins.SCOPE_ANNOTATION):
            stack.enter_context(origins.scope(name))
    if origins.are_lines_requested():
        frames = [origins.Line(file, int(number)) for file, number in _FRAME.findall(node.stack_trace or "")]
        if line := next((frame for frame in reversed(frames) if origins.is_users(frame.file)), None):
            stack.enter_context(origins.at(line))
    return stack
