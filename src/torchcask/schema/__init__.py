"""Programs and their weights as plain data, and the rules that the data must keep."""
