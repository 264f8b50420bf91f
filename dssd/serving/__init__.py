"""Serving many visitors: their jobs, the queue, and the engines that answer."""
