"""Each module times one path beside its peers: `python -m benchmarks.<name>`, or `make bench` for all."""
