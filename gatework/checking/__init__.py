"""`gatework check`: tries every task on this machine's devices, with made-up data."""
