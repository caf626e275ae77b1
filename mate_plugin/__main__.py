"""`python -m mate_plugin`, and so `torchrun -m mate_plugin`, is the `mate-plugin` command."""

from .reference.cli import main

if __name__ == "__main__":
    main()
