"""From an `nn.Module` and examples to a stored model.

The model runs on real tensors while its calls of torch are recorded, module by module. Each size or
dtype that it reads is a proxy, so that the record holds how it was computed and not its value.
"""
