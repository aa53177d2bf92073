"""The `kf-keras` command: its arguments and its reports."""
