"""The `mtdetr` command: arguments and printing over the library."""
