"""What a program would cost on a TPU, with no chip: from the TPU's own compiler, or from our own estimate."""

from torch_systolic._host.libtpu import MissingLibtpuError
from torch_systolic._host.slices import UnknownTpuError
from torch_systolic.plan._compiler import Compiler, Estimate, compile_for
from torch_systolic.plan._plan import Plan, plan
from torch_systolic.plan._report import Report

__all__ = ["Compiler", "Estimate", "MissingLibtpuError", "Plan", "Report", "UnknownTpuError", "compile_for", "plan"]
