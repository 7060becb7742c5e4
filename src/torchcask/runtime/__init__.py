"""The fast path: a program's schema to an `nn.Module`, without sympy, dynamo or fake tensors."""
