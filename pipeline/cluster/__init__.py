"""`plan` and `submit`: what a run would take on a cluster, and queueing it there."""
