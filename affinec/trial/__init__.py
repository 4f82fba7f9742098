"""`affinec run`: a transfer on made-up data, and what its targets must then hold."""
