"""Immutable records, their stored form and the providers' wire formats. No I/O."""
