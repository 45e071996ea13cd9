"""Run `python train.py --help`."""

if __name__ == "__main__":
    from certlight.train.cli.main import main

    main()
