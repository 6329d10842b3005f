"""kdb+ formats to nanosecond Arrow: IPC messages, tickerplant logs and HDB files."""
