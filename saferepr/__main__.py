"""`python -m saferepr`. Also runs by its path, which is how an editor's own copy is started."""

import os
import sys

if not __package__:
    _package = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _package]
    sys.path.append(os.path.dirname(_package))

from saferepr._hosts.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
