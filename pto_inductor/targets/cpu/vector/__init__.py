"""C++ for vector functions."""
