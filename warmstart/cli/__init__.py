"""The command line: argument parsing, configuration, and the helpers that its commands share."""
