"""What turns a client's interactions into each chunk's conditions. No I/O, and no clock."""
