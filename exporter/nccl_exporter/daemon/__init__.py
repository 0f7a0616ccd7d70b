"""The running exporter: source threads feed one queue, and one thread owns the state.

That thread publishes an immutable snapshot each second, or sooner on news. A stall detector needs its own clock, so a
scrape collects nothing: it reads the snapshot. The daemon keeps no files. After a restart it rebuilds its view from the
tail of each log, and from the probes, which remember their last progress and longest pauses.
"""
