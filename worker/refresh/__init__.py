"""Background refresh of live signals, users' lists, item lists and popular lists."""
