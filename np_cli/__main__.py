"""`python -m np_cli` is `np`."""

from np_cli.cli.main import main

main()
