"""`python -m framefeed`, which is also how torchrun and accelerate launch `framefeed train`."""

import sys

from framefeed.cli.app import main

if __name__ == "__main__":
    sys.exit(main())
