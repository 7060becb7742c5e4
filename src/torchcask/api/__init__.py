"""The public functions: their reference, and their wiring.

Each imports what it needs when it is called, so that `open` needs no torch.
"""
