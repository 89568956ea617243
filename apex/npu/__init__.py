"""Call any aclnn operator, CANN's own or a custom one, on torch tensors.

out = torch.empty_like(x)
apex.npu.operator("Abs")(x, out)
"""

from ._catalogue import operator, operators, signature
from ._operator import Operator
from ._signature import Parameter, Signature

__all__ = ["Operator", "Parameter", "Signature", "operator", "operators", "signature"]
