"""The Triton kernels and their launch. Importing a module here imports Triton."""
