import sys

from makelm.cli.main import main

sys.exit(main())
