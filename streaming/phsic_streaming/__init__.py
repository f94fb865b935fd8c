"""The parts of streaming PMI. Import `StreamingPMI` from `phsic_torch`."""
