"""`python -m sparse8_cli` is the `sparse8` command."""

from sparse8_cli import main

if __name__ == "__main__":
    main()
