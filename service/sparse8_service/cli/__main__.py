"""`python -m sparse8_service.cli` is the `sparse8` command."""

from sparse8_service.cli import main

if __name__ == "__main__":
    main()
