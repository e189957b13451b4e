"""`stepwell up`: keeps the servers running, deploys the flows, and runs what the UI and the schedules ask for."""
