"""Working with a policy away from live traffic, through the gateway's own decision code."""
