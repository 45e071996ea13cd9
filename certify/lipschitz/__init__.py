"""ℓ2 certificates from an upper bound on the Lipschitz constant."""
