"""Seeded arguments for any of the interpreter's operators, with many edge cases.

Each maker is a function of a `random.Random`.
"""

import itertools
import math
import re
import struct

import torch

SMALLEST = -(2**63)
LARGEST = 2**63 - 1


def among(*values):
    return lambda random: random.choice(values)


def either(*makers):
    return lambda random: random.choice(makers)(random)


def between(low, high):
    return lambda random: random.randint(low, high)


def lists(maker, shortest=0, longest=4):
    return lambda random: [maker(random) for _ in range(random.randint(shortest, longest))]


def joined(parts, longest):
    return lambda random: "".join(lists(among(*parts), 0, longest)(random))


def tensors(*shapes):
    def make(random):
        generator = torch.Generator().manual_seed(random.randrange(4))
        dtype = random.choice([torch.float32, torch.float64, torch.int64, torch.bool])
        return (torch.randn(random.choice(shapes), generator=generator) * 3).to(dtype)

    return make


def any_float(random):
    return struct.unpack("d", random.randbytes(8))[0]


def moderate(random):
    return random.randint(-24, 24) / 8 + 0.013


def quantized(_):
    return torch.quantize_per_tensor(torch.arange(3.0), 0.5, 1, torch.quint8)


small = between(-4, 6)
integers = either(
    small,
    small,
    among(SMALLEST, LARGEST, 2**53 + 1, -(2**62) - 1, 2**31, 2**32, 64, 255),
    between(SMALLEST, LARGEST),
)
floats = either(
    among(0.0, -0.0, 0.5, 1.5, -2.5, 1.0, -1.0, 0.1, 2.0**53, 2.0**63, 1e10, 1e17, 1e300, 5e-324),
    among(math.inf, -math.inf, math.nan, 2.0, -3.0),
    lambda random: random.uniform(-9, 9),
    any_float,
)
BY_KIND = {
    "IntType": integers,
    "SymIntType": integers,
    "FloatType": floats,
    "ComplexType": lambda random: complex(moderate(random), moderate(random)),
    "NumberType": either(integers, floats),
    "BoolType": among(False, True),
    "StringType": either(joined("ab", 2), joined("abAB1 _,\t\n\r\f-é", 7)),
    "TensorType": tensors((), (1,), (3,), (2, 3)),
    "DeviceObjType": among(torch.device("cpu"), torch.device("meta")),
    "GeneratorType": among(None),
}
vector = tensors((3,))
shapes = lists(among(1, 3), longest=3)
scales = among(1.5, 2.0, 0.7)
# By a pattern for the schema, the makers for some parameters. A further argument has a number.
SPECIAL = {
    r".*": {"dtype": among(3, 4, 6, 7, 11), "memory_format": among(0, 2)},
    r"aten::(center|[lr]just|zfill)": {"width": between(0, 9), "fillchar": among("*", "", "ab")},
    r"aten::mul_?\.(left_t|right_|t)\b|prim::rangelist": {"n": small},
    r"aten::factorial": {"a": between(-1, 30)},
    r"aten::ldexp": {"i": between(-3000, 3000)},
    r"aten::__range_length": {"lo": small, "hi": small, "step": small},
    r"aten::(Int|Float)\.str": {"a": either(joined("019.e-+ _", 4), among("inf", "-0x1f"))},
    r"aten::ord": {"string": joined("aé", 2)},
    r"aten::chr": {"i": either(between(-1, 127), among(0x110000))},
    r"aten::device": {"a": among("cpu", "cuda:1", "x")},
    r"aten::get_autocast_dtype": {"device_type": among("cpu", "cuda")},
    r"aten::format": {"self": joined(["{}", "{", "{0}", "a"], 3)},
    r"aten::percentFormat": {
        "self": joined(["%d", "%s", "%f", "%e", "%E", "%%", "%c", "%x", "a"], 3),
        0: between(32, 126),
        1: moderate,
    },
    r"aten::(_infer_size|broadcast_shapes)": {"a": shapes, "b": shapes},
    r"prim::BroadcastSizes": {0: shapes, 1: shapes},
    r"aten::(size|stride)\.int|prim::Var": {"dim": between(-1, 1), 2: between(-1, 1)},
    r"aten::split\(": {"self": vector, "split_sizes": among([1, 2], [2]), "dim": between(-1, 1)},
    r".*hacked_twin": {
        "self": vector,
        "indices": among([torch.tensor([2, 0])]),
        "values": tensors((), (2,)),
        "unsafe": among(False),
    },
    r"aten::_convolution": {
        "input": among(torch.arange(20.0).view(1, 2, 10)),
        "weight": among(torch.arange(12.0).view(2, 2, 3)),
        "bias": among(torch.ones(2)),
        "groups": among(1),
        "output_padding": among([0]),
        **dict.fromkeys(("stride", "padding", "dilation"), among([1], [2])),
    },
    r"aten::einsum": {"a": tensors((2, 3)), 0: among([0, 1]), 1: among([1, 0], [0])},
    r"aten::dequantize": {
        "qtensor": quantized,
        "qtensors": lists(quantized),
        "tensors": lambda random: (quantized(random),),
    },
    r"aten::_tensor_to_list": {"self": among(torch.tensor([1, 2], dtype=torch.int32))},
    r"aten::_list_to_tensor": {"self": lists(small)},
    r"aten::_no_grad": {
        "weight": among(torch.full((3, 2), 4.0)),
        "input": among(torch.tensor([2, 0])),
        "a": among(0.0),
        **dict.fromkeys(("max_norm", "norm_type", "b", "std", "mean", "val"), scales),
    },
    r"aten::__(interpolate|upsample)": {
        "input": among(torch.arange(12.0).view(1, 1, 3, 4)),
        "mode": among("nearest", "bilinear", "bicubic", "area"),
    },
}


def maker_of(jit_type, makers, lengths):
    kind = jit_type.kind()
    if kind in makers:
        return makers[kind]
    parts = [each for each in jit_type.containedTypes() if each.kind() != "NoneType"]
    items = [maker_of(each, makers, lengths) for each in parts]
    if kind == "OptionalType":
        return either(among(None), items[0])
    if kind == "ListType":
        return lists(items[0], *lengths)

    def make_tuple(random):
        return tuple(item(random) for item in items)

    def make_dict(random):
        return {key: value for key, value in lists(make_tuple)(random) if not has_nan(key)}

    return make_dict if kind == "DictType" else make_tuple


def has_nan(value):
    if isinstance(value, list | tuple):
        return any(map(has_nan, value))
    return isinstance(value, float) and math.isnan(value)


def arguments_for(schema, types, random, is_inexact):
    """With `is_inexact`, the numbers are of moderate size."""
    special = {}
    for pattern, by_name in SPECIAL.items():
        special |= by_name if re.match(pattern, str(schema)) else {}
    makers = dict(BY_KIND)
    lengths = (0, 4)
    if re.match(r"aten::__(interpolate|upsample)", schema.name):
        makers |= {"IntType": between(1, 5), "FloatType": scales}
        lengths = (2, 2)
    elif any(each.kind() in ("ListType", "DictType", "StringType") for each in types):
        makers["TensorType"] = tensors((), (1,))
        makers["IntType"] = small if types[0].kind() == "StringType" else integers
    if is_inexact:
        makers |= {"IntType": among(-3, -1, 2, 5), "FloatType": moderate}
    names = [each.name for each in schema.arguments]
    names += range(len(types) - len(names))
    drawn = []
    for name, jit_type in zip(names, types, strict=True):
        maker = special.get(name)
        if maker is None:
            maker = maker_of(jit_type, makers, lengths)
            # A key or an item to look for is often one that is there.
            held = list(drawn[0]) if drawn and isinstance(drawn[0], list | dict) else []
            if held and jit_type == types[0].containedTypes()[0]:
                maker = either(maker, among(*held))
        elif jit_type.kind() == "OptionalType":
            maker = either(maker, among(None))
        drawn.append(maker(random))
    return drawn


def is_defined(name, arguments):
    """For the others, the interpreter hangs, ends the process, or does what C++ leaves open."""
    first, second, *_ = *arguments, None, None
    if re.search("remainder|floordiv|divmod|gcd", name) and type(first) is type(second) is int:
        return second != 0 and SMALLEST not in (first, second)
    if re.search("count|replace|rsplit|partition", name):
        return second != ""
    if name in ("aten::dict", "prim::min", "prim::max") and isinstance(first, list):
        # NaN as a key, or in one of two lists, which torch's versions treat differently.
        return not has_nan(arguments) or (second is None and name != "aten::dict")
    if "sort" in name:  # Equal items come in any order.
        return all(a < b or b < a for a, b in itertools.combinations(first, 2))
    if re.search("ceil|floor", name):
        return not 2**63 - 512 <= first <= 2**63
    if name == "aten::slice":
        return arguments[-1] != SMALLEST
    if name == "aten::to":  # A copy needs a dtype or a device.
        return not arguments[-1] or any(each is not None for each in arguments[1:-2])
    if re.search("interpolate|upsample", name):
        return (arguments[1] is None) != (arguments[2] is None)
    return True
