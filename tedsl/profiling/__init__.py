"""Says where a program's time goes: measured on this machine, or modelled for another."""
