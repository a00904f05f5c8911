"""Apart from the package's `__init__`, which stands above every module that needs this."""

__version__ = "0.1.0"
