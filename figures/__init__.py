"""Scripts that draw the paper's figures."""
