import sys

from gpt2tool.cli import main

sys.exit(main())
