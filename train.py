"""Run `python train.py --help`."""

if __name__ == "__main__":
    from train.main import main

    main()
