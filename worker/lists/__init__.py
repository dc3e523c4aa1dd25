"""The single write path for users' histories and stored lists."""
