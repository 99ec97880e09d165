"""`python -m jaxckpt`."""

import sys

from jaxckpt._cli.main import main

sys.exit(main())
