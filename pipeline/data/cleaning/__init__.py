"""The `clean` stage: filters, duplicate removal and decontamination."""
