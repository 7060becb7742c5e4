"""`python -m torchcask`."""

from torchcask.cli.main import main

main()
