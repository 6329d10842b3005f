"""The daemon: from the tickerplant to the journal, and from the journal to the sinks."""
