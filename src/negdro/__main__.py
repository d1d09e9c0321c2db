import sys

from negdro.cli import main

if __name__ == "__main__":
    sys.exit(main())
