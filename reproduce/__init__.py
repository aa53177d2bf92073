"""The commands that reproduce each result, and one subpackage for each subject."""

import os
import platform

# Otherwise TensorFlow logs CUDA errors on a machine without a GPU.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if platform.machine().lower() in ("x86_64", "amd64"):
    # TensorFlow enables oneDNN only on recent CPUs, but its convolutions are faster on all.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
