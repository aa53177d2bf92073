"""Shared code of the scripts: command line, runner, result files, hardware and plot style."""
