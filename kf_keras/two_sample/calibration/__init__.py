"""The null distribution: toy generation, one strategy for each type of null, and saved files."""
