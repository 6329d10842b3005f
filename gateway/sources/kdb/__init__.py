"""History that kdb+ holds: tickerplant logs, HDBs and a running process."""
