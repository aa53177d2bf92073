"""The `--isa` option, which limits all numerical libraries to an older CPU instruction set."""

import argparse
import os


def add_isa_argument(parser: argparse.ArgumentParser) -> None:
    """Add the option `--isa`.

    Args:
        parser: The parser to modify.
    """
    parser.add_argument(
        "--isa",
        choices=["native", "avx2"],
        default="native",
        help="instruction set; avx2 disables AVX-512 in oneDNN, MKL, torch and XLA, which implies "
        "float32",
    )


def limit_instruction_set(isa: str) -> None:
    """Set the environment variables that limit the instruction set of subsequent child processes.

    Args:
        isa: "avx2", or "native" for no limit.
    """
    if isa == "avx2":
        os.environ.update(
            ONEDNN_MAX_CPU_ISA="AVX2",
            MKL_ENABLE_INSTRUCTIONS="AVX2",
            ATEN_CPU_CAPABILITY="avx2",
            XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
        )
