"""debugpy and PyCharm's pydevd."""
