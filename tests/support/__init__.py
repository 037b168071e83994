"""What the tests share: launching ranks, and the runner behind lockstep-test."""
