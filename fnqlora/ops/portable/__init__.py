"""Every primitive in torch's own operations, for any device. This is both the reference and the fallback."""

from fnqlora.ops.portable import attention, choice, delta_rule, grouped, int8, matmul

__all__ = ["attention", "choice", "delta_rule", "grouped", "int8", "matmul"]
