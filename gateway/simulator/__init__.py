"""A tickerplant that needs no kdb+: the same sockets, messages and logs, for trying and testing subscribers."""
