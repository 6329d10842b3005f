"""What viewers and operators see of a running gateway: the live page, subscriptions, health and metrics."""
