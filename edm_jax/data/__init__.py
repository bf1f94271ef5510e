"""Sources, the checking pass, batches, codecs and conditions."""
