"""One module per command, each with `main(parser, argv)`."""
