"""The table of rules. Each maps a node's views to that of its first output, or raises.

views        operators that move values, and shape arithmetic
arithmetic   elementwise operators, in NumPy or in a kernel
reductions   sums and maxima over features or tokens, and softmax
layers       int8 and float layers, and layer norm
attention    attention, and its narrowing to the first token
"""

from sparse8.graph import Node
from sparse8.runtime.network.compiled.rules import arithmetic, attention, layers, reductions, views
from sparse8.runtime.network.compiled.tensors import require
from sparse8.runtime.network.compiled.trace import Trace

_RULES = views.RULES | arithmetic.RULES | reductions.RULES | layers.RULES | attention.RULES
#: Older ones give some operators other attributes, and other ways to broadcast.
_OLDEST_OPSET = 11


def apply_rule(trace: Trace, node: Node) -> None:
    require(trace.graph.opset >= _OLDEST_OPSET)
    trace.name = node.writes[0]
    trace[node.writes[0]] = _RULES[node.operator](trace, node)
