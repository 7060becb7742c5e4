"""Files from `torch.export.save`, read as the JSON and raw bytes that they are."""
