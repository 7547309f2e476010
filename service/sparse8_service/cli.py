"""Where the command lived in 0.1.0. Scripts of that release still import it, or run it with -m."""

from sparse8_cli import main

if __name__ == "__main__":
    main()
