"""Servers, proxies and writers that several tests share."""
