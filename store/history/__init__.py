"""The binary format of user histories and the merge of events into them. Nothing here does I/O."""
