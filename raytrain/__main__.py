"""`python -m raytrain`, which is also how torchrun starts it."""

from raytrain.cli.main import main

if __name__ == "__main__":
    main()
