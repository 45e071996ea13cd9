"""The commands that need no Trainer. Each module has a `main(argv)`, and imports torch only once it has parsed."""
