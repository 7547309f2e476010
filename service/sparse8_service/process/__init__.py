"""What the whole process shares: settings, logs, threads and child processes."""
