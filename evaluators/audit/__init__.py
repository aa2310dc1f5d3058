"""Whether the scores mean anything: bursts of one label, and test rows that were trained on."""
