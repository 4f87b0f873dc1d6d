import sys

from retinue.cli import main

sys.exit(main())
