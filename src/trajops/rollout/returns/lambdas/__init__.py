"""`lambda_returns`: a linear scan, fused with the few ops around it."""
