"""From ATen graphs to the fusion IR."""
