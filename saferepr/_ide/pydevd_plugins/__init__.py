# Shared with the debugger's own plugins.
__path__ = __import__("pkgutil").extend_path(__path__, __name__)
