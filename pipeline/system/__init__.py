"""What every stage needs of the machine: its files, cores, devices and signals."""
