"""The watchdog: when ranks wait for each other too long, it says where every one of them is."""
