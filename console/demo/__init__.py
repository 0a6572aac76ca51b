"""The demo: a sample issuer, sample servers and scripted agents, round the real stack."""
