from duplexfleet_ops.cli import main

main()
