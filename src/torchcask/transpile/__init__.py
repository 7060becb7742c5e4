"""A TorchScript module as plain `nn.Module`s in generated Python. Nothing here calls the JIT."""
