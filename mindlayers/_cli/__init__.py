"""The `mindlayers` command: one module for each subcommand."""
