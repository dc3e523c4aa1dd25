"""One module per command, each with `run(settings, options)` and imported only when it runs."""
