"""`python -m roadunc` is the `roadunc` command."""

from roadunc.cli import main

if __name__ == "__main__":
    main(prog_name="roadunc")
