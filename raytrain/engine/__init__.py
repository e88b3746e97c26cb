"""What each rank runs. `worker` starts it, `trainer` has the loop and `step` the gradient step."""
