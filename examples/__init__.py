"""Example scripts. This file lets import-linter check their imports."""
