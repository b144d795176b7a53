"""The compiled CPU kernel. Importing any module of this package imports Numba."""
