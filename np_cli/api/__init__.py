"""The public API, which `np_cli` exports and the command line calls."""
