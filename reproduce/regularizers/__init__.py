"""The study of KF against label smoothing and dropout, which `compare_regularizers.py` runs."""
