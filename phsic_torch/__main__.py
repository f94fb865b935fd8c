"""`python -m phsic_torch` is the `phsic` command."""

from phsic_torch.cli.app import main

if __name__ == "__main__":
    main()
