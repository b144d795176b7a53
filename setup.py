"""For tools that expect this file. The metadata lives in pyproject.toml."""

from setuptools import setup

setup()
