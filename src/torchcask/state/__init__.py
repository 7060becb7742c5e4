"""Trees of tensors and plain values to the schema and back: what `torch.save` would pickle."""
