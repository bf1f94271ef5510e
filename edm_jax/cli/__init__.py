"""The command line: its flags, one function a mode, and the folders that it writes."""
