"""Types and operators as the commands print them."""

from torchcask.schema import program as p
from torchcask.schema.arguments import spell_argument
from torchcask.schema.expressions import spell
from torchcask.schema.script import TensorShape


def spell_type(value: p.Type | TensorShape | None) -> str:
    match value:
        case p.TensorType(dtype, shape):
            return f"{dtype}[{', '.join(map(spell, shape))}]"
        case TensorShape(dtype, None):
            return f"{dtype or 'tensor'}[...]"
        case TensorShape(dtype, tuple(sizes)):
            spelled = ("?" if size is None else str(size) for size in sizes)
            return f"{dtype or 'tensor'}[{', '.join(spelled)}]"
        case p.SubclassType(outer, cls):
            return f"{cls.name} {spell_type(outer)}"
        case p.SymbolicType(kind, expression):
            return f"{kind} {spell(expression)}"
        case p.ConstantType(constant):
            return spell_argument(constant)
        case p.SequenceType(_, items):
            return f"({', '.join(map(spell_type, items))})"
    return "?"


def operator_name(operator: p.Operator) -> str:
    return operator.name.replace("::", ".")
