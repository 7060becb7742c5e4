"""Files from `torch.save`. Their pickles are parsed as data, and run only with `trust`."""
